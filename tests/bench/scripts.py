"""What people do today: a git worktree, bubblewrap, and a diff of the index."""

import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from support.world import World

from .edits import Edit
from .settings import Settings
from .timing import let_files_age, timed
from .workspace import remove, tool

# Each gets the source as its folder, the worktree as $1 and the agent as $2.
RUN_AND_DIFF = """
{sandbox} --bind "$1" /work --chdir /work sh -c "$2"
git -C "$1" add -A
git -C "$1" diff --cached --binary
"""
WARM_TURN = f"""
git status --porcelain > /dev/null
git -C "$1" reset -q --hard
git -C "$1" clean -qfd
{RUN_AND_DIFF}
"""
FIRST_TURN = f"""
git worktree add -q --detach "$1"
{RUN_AND_DIFF}
git worktree remove --force "$1"
"""


def sandbox() -> list[str]:
    system = [word for path in ("/usr", "/etc", "/bin", "/lib", "/lib64") for word in ("--ro-bind-try", path, path)]
    private = ["--proc", "/proc", "--dev", "/dev", "--tmpfs", "/tmp"]
    return [tool("bwrap"), "--unshare-all", "--die-with-parent", "--new-session", *system, *private]


def scripted_turn(world: World, script: str, project: Path, worktree: Path, edit: Edit) -> float:
    argv = ["sh", "-ec", script.format(sandbox=shlex.join(sandbox())), "sh", str(worktree), edit.command]
    done = timed(world, argv, cwd=project)
    edit.check_patch(done.stdout)
    return done.seconds


@contextmanager
def kept_worktree(settings: Settings, world: World, project: Path) -> Iterator[Path]:
    """Its index and the source's are newer than their files, so git trusts them."""
    path = world.root / "worktree"
    try:
        world.git("worktree", "add", "-q", "--detach", path, cwd=project, timeout=None)
        let_files_age(settings)
        for folder in (project, path):
            assert not world.git("status", "--porcelain", cwd=folder), f"{folder} is not clean"
        yield path
    finally:
        remove(world, path)
        world.git("worktree", "prune", cwd=project)
