# Readies a sprite for an agent, before any model has been asked anything, and prints JSON lines.
#   $1  the folder in which the user's set-up is staged, laid out as a home is
#   $2  the program whose version is wanted, if any
#   $3  its npm package
#   the rest are the paths in that folder that the sprite's home is to have too
staged=$1 program=$2 package=$3
shift 3

if [ $# -gt 0 ]; then
  find "$staged" -type f -exec chmod a-w {} +
  xargs -0 -r chmod a+x <"$staged.executables"
fi
# Instructions and skills name their files by `~`. What the sprite has of its own stays.
index=0
for path; do
  mkdir -p "$(dirname "$HOME/$path")" && ln -sT "$staged/$path" "$HOME/$path"
  [ "$HOME/$path" -ef "$staged/$path" ] || cmp -s "$HOME/$path" "$staged/$path" || echo "{\"shadowed\": $index}"
  index=$((index + 1))
done 2>/dev/null

[ -n "$program" ] || exit 0
# Some take two seconds to say their version, and one from npm has it in its package.
installed=$(readlink -f "$(command -v "$program")")
case $installed in
*/node_modules/"$package"/*) said=$(grep '^  "version":' "${installed%/node_modules/"$package"/*}/node_modules/$package/package.json") ;;
*) said=$(timeout -s KILL 20 "$program" --version 2>/dev/null | head -c 1000) ;;
esac
printf '{"version": "%s"}\n' "$(printf %s "$said" | grep -aoE '[0-9]+\.[0-9][0-9A-Za-z.+-]*' | head -n 1)"
