# Reports what an agent did with git. It runs in the sprite, since the agent has had its hands on
# the repository. The lines that call `survey` are added below.
#
# Each call prints six lists. Every item ends in a zero byte, and so does every list.
set -eu
export GIT_CONFIG_GLOBAL=/dev/null GIT_OPTIONAL_LOCKS=0 GIT_NO_LAZY_FETCH=1 GIT_LITERAL_PATHSPECS=1

git() { command git -c core.fsmonitor=false -c log.showSignature=false -c safe.directory='*' "$@"; }
end_list() { printf '\0'; }

# survey FOLDER BASE KNOWN: KNOWN are the commits that it had before the turn.
survey() (
  if [ ! -e "$1/.git" ]; then
    printf '\0\0\0\0\0\0'
    exit
  fi
  cd "$1"
  base=$2 known=$3
  export GIT_DIR=.git
  git rev-parse --git-dir >/dev/null
  head=$(git rev-parse --quiet --verify 'HEAD^{commit}') || head=

  # HEAD, and its tree.
  [ -z "$head" ] || git log -z -1 --format='%H%x00%T' "$head" --
  end_list

  # The messages of HEAD's new commits, oldest first. Each follows a line with its author and one with its committer.
  [ -z "$head" ] || git log -z --ignore-missing --no-merges --reverse --max-count=100 --encoding=UTF-8 --format='%ae%n%ce%n%B' "$head" --not $known --
  end_list

  # The tracked paths, each after a letter and a space. `S` is for one that is not to be on disk.
  git ls-files -z -t
  end_list

  # How the index differs from the base.
  [ -z "$base" ] || git diff-index --cached --raw -z --no-renames --ignore-submodules=none "$base" -- || true
  end_list

  # The new commits that HEAD lacks, each with its tree and the ref that reaches it. A commit that
  # was made on a detached HEAD and then left has no ref, but the reflog names it.
  left=$(git log --walk-reflogs --format=%gs HEAD -- 2>/dev/null | sed -n 's/^checkout: moving from \([0-9a-f]\{40,64\}\) .*/\1/p')
  git log -z --ignore-missing --source --topo-order --format='%T %S' --all $left --not $head $known --
  end_list

  # The linked worktrees that have uncommitted changes.
  if [ -d .git/worktrees ]; then
    git worktree list --porcelain | sed -n 's/^worktree //p' | tail -n +2 | while IFS= read -r folder; do
      if [ -d "$folder" ] && [ -n "$(unset GIT_DIR; git -C "$folder" status --porcelain 2>&1)" ]; then
        printf '%s\0' "$folder"
      fi
    done
  fi
  end_list
)
