# Runs opencode so that it leaves nothing of its own in the project or the home.
#   $1  the staged home
#   the rest is the command. With none, the project's files are made writable again.
staged=$1
shift

release() {
  [ ! -e "$staged.held" ] || xargs -0 -r chmod u+w <"$staged.held"
  rm -f "$staged.held"
}
[ $# -gt 0 ] || { release; exit; }

# As it starts, it adds a line to the project's settings and installs a package beside them, unless
# they are read-only.
dir=$PWD
while [ -n "$dir" ]; do
  for name in opencode.json opencode.jsonc .opencode/opencode.json .opencode/opencode.jsonc .opencode; do
    if [ -w "$dir/$name" ] && chmod u-w "$dir/$name"; then printf '%s\0' "$dir/$name"; fi
  done
  dir=${dir%/*}
done >"$staged.held" 2>/dev/null

# Its two folders in the home become links. Setting the XDG variables instead would hide other
# tools' files from the model's commands, so that is only for a sprite with such a folder of its own.
config=${XDG_CONFIG_HOME:-$HOME/.config} data=${XDG_DATA_HOME:-$HOME/.local/share}
unlink_all() {
  find "$config/opencode" "$data/opencode" -depth \( -lname "$staged/*" -o -type d -empty \) -delete
} 2>/dev/null
link() {
  mkdir -p "$1" && ln -sT "$staged/$2/opencode" "$1/opencode"
} 2>/dev/null
unlink_all
link "$config" .config || export XDG_CONFIG_HOME="$staged/.config"
link "$data" .local/share || export XDG_DATA_HOME="$staged/.local/share"

"$@"
code=$?
release
unlink_all
exit "$code"
