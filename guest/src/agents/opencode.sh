# Runs opencode so that it leaves nothing of its own in the project or the home.
#   $1  the staged home
#   the rest is the command
staged=$1
shift

# As it starts, it adds a line to the project's settings and installs a package beside them, unless
# they are read-only.
dir=$PWD
while [ -n "$dir" ]; do
  for name in opencode.json opencode.jsonc .opencode/opencode.json .opencode/opencode.jsonc .opencode; do
    if [ -w "$dir/$name" ] && chmod u-w "$dir/$name"; then printf '%s\0' "$dir/$name"; fi
  done
  dir=${dir%/*}
done >"$staged.held" 2>/dev/null

# It can read the settings once more after they are writable again, so that line is taken out at
# the end, if it is all that has changed.
keep_copy='[ ! -f "$1" ] || { mkdir -p "$0${1%/*}" && cat "$1" >"$0$1"; }'
undo_line='[ -f "$0$1" ] && ! cmp -s "$0$1" "$1" || exit 0
sed "1{N;s|\n  \"\$schema\": \"https://opencode.ai/config.json\",||;}" "$1" | cmp -s - "$0$1" || exit 0
cat "$0$1" >"$1"'
xargs -0 -r -n 1 sh -c "$keep_copy" "$staged.settings" <"$staged.held"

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

# Its first event comes once the model has begun to answer.
rm -f "$staged.events" && mkfifo "$staged.events" || exit 70
{
  IFS= read -r first
  xargs -0 -r chmod u+w <"$staged.held"
  printf '%s\n' "$first"
  cat
} <"$staged.events" &
# A pipe that still had a name would hold up any search of its folder.
exec 3>"$staged.events" && rm "$staged.events"
"$@" >&3 3>&-
code=$?
exec 3>&-
wait
xargs -0 -r -n 1 sh -c "$undo_line" "$staged.settings" <"$staged.held" 2>/dev/null
unlink_all
exit "$code"
