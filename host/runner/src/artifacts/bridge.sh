# The Artifact tool's stdio server, inside a sprite. It only carries messages: each line goes into
# the next numbered file with the current folder, and the host writes the answer beside it.
box=${0%/*}
draft=$(mktemp "$box/draft.XXXXXX") || exit 1
n=1
first=$(readlink "/proc/$PPID/cwd" 2>/dev/null)
while IFS= read -r line || [ -n "$line" ]; do
  # Our own folder counts until the program that started us moves to another.
  here=$(readlink "/proc/$PPID/cwd" 2>/dev/null)
  [ -n "$here" ] && [ "$here" != "$first" ] || here=$PWD
  printf '%s\0%s' "$here" "$line" >"$draft"
  until ln "$draft" "$box/ask.$n" 2>/dev/null; do
    [ -e "$box/ask.$n" ] || exit 1
    n=$((n + 1))
  done
  rm -f "$draft"
  # An answer is one line, which is empty for a notification.
  until [ -s "$box/answer.$n" ] && [ -z "$(tail -c 1 "$box/answer.$n")" ]; do sleep 0.01; done
  grep -a . "$box/answer.$n"
done
