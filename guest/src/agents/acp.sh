# Runs an agent that speaks the Agent Client Protocol. It is a server, and may outlive its input, as
# Gemini does while an MCP server lives. Being dismissed for that is no failure of its own.
#   $1  a folder for this script's files
mkdir -p "$1" && dir=$(mktemp -d "$1/acp.XXXXXX") && mkfifo "$dir/input" || exit 70
shift
exec 3<&0
{
  cat <&3 >"$dir/input"
  sleep 1
  : >"$dir/dismissed"
  kill "$(cat "$dir/pid")"
  sleep 3
  kill -KILL "$(cat "$dir/pid")"
} >/dev/null 2>&1 &
# A pipe that still had a name would hold up any search of its folder.
exec <"$dir/input" 3<&- && rm "$dir/input"
sh -c 'echo $$ >"$0" && exec "$@"' "$dir/pid" "$@"
code=$?
kill $! 2>/dev/null
[ -e "$dir/dismissed" ] || exit "$code"
