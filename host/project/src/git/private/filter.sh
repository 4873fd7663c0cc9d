#!/bin/sh
# Stands in for the user's git filters, none of which runs in a sandbox.
#   filter clean|smudge KIND PATH GIT_PID
#
# It answers from what was known of the files when the project was copied, and from what it has
# cleaned since:
#   cleaned      a line for each file's contents: their SHA-256 as a blob, and the id that git stores
#   smudged/ID   the contents that git's object ID stands for
#   ../lfs/      the contents that LFS pointers stand for, as git-lfs keeps them
set -eu
action=$1 kind=$2 path=$3 git_pid=$4 here=${0%/*}
input=$(mktemp "$here/input-XXXXXX")
trap 'rm -f "$input" "$input.clean"' EXIT
cat >"$input"
size=$(wc -c <"$input")

id_of() { git hash-object --no-filters --stdin; }
starts_with() { [ "$(head -c 64 "$input" | tr -d '\0' | head -c "${#1}")" = "$1" ]; }
is_pointer() { [ "$size" -le 1024 ] && starts_with 'version https://git-lfs.github.com/spec/v1'; }
# Reads a pointer.
lfs_path() { echo "$here/../lfs/objects/$(sed -n 's|^oid sha256:\(\(..\)\(..\)[0-9a-f]*\).*|\2/\3/\1|p')"; }
# The first word of the calling git's command line that is neither an option nor an option's value.
git_command() { tr '\0' '\n' <"/proc/$git_pid/cmdline" | sed '1d; /^-[Cc]$/{N;d;}; /^-/d; q'; }

clean() {
  key=$({ printf 'blob %s\0' "$size"; cat "$input"; } | sha256sum | cut -c 1-64)
  if line=$(grep -m 1 "^$key " "$here/cleaned"); then
    git cat-file blob "${line#* }"
    return
  fi
  if [ "$kind" = lfs ] && [ "$size" -gt 0 ] && ! is_pointer; then
    oid=$(sha256sum <"$input" | cut -c 1-64)
    printf 'version https://git-lfs.github.com/spec/v1\noid sha256:%s\nsize %s\n' "$oid" "$size" >"$input.clean"
    place=$(lfs_path <"$input.clean")
    mkdir -p "${place%/*}"
  else
    # With no key nothing is encrypted, but git sees a binary file of the real one's size.
    [ "$kind" != git-crypt ] || printf '\0GITCRYPT\0%.12s' "$key" >"$input.clean"
    cat "$input" >>"$input.clean"
    place=$here/smudged/$(id_of <"$input.clean")
  fi
  ln -f "$input" "$place"
  cat "$input.clean"
}

# git has removed the file by now, and the turn's patch must not.
put_back() {
  git cat-file -e ":$path" 2>/dev/null && [ ! -e "$path" ] || return 0
  known=$here/smudged/$(git rev-parse ":$path")
  [ -f "$known" ] || known=$(git cat-file blob ":$path" | lfs_path)
  [ ! -f "$known" ] || cat "$known" >"$path"
  case $(git --literal-pathspecs ls-files --stage -- "$path") in 100755*) chmod +x -- "$path" ;; esac
}

smudge() {
  known=$here/smudged/$(id_of <"$input")
  # git may have converted the line ends before it called the filter.
  [ -f "$known" ] || known=$here/smudged/$(sed 's/\r$//' "$input" | id_of)
  [ -f "$known" ] || ! is_pointer || known=$(lfs_path <"$input")
  if [ -f "$known" ]; then
    cat "$known"
  elif [ "$kind" = clean-only ] || { [ "$kind" = lfs ] && ! is_pointer; } || { [ "$kind" = git-crypt ] && ! starts_with GITCRYPT; }; then
    cat "$input"
  elif git_command | grep -qxE 'annotate|blame|diff|log|show'; then
    echo "This version is not in the sandbox: $(id_of <"$input")"
  else
    # A pointer or ciphertext in the file's place would end up in the turn's patch.
    echo "This version of $path is not in the sandbox, where its git filter cannot run." >&2
    put_back
    exit 1
  fi
}

"$action"
