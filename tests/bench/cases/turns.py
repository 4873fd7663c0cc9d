"""A turn and its undoing, beside the scripts that do the same."""

import json
from collections.abc import Iterator
from pathlib import Path

from support.observe import printed

from ..edits import our_turn, three_files
from ..fixtures import generated, projects
from ..report import Row, race
from ..scripts import FIRST_TURN, WARM_TURN, kept_worktree, scripted_turn
from ..settings import Settings
from ..timing import Medians, compare, compare_warm, let_files_age, timed
from ..workspace import TOOL_PATH, new_world, remove, tool

SCRIPT = "worktree and bubblewrap"


def warm(settings: Settings) -> Iterator[Row]:
    for project in projects(settings):
        target = 1.5 if project.files <= 1_000 else 2
        yield race(f"Warm turn, {project.label}", _warm(settings, project.path), SCRIPT, target)


def _warm(settings: Settings, project: Path) -> Medians:
    with new_world() as world, kept_worktree(settings, world, project) as worktree:
        edit = three_files(world, project)
        return compare_warm(
            settings,
            lambda: our_turn(world, project, edit()),
            lambda: scripted_turn(world, WARM_TURN, project, worktree, edit()),
        )


def against(settings: Settings) -> Iterator[Row]:
    for project in projects(settings):
        yield race(f"Warm turn, {project.label}", _against(settings, project.path), "the other build", 1)


def _against(settings: Settings, project: Path) -> Medians:
    with new_world() as world, new_world() as other:
        other.binary, edit = settings.other_binary, three_files(world, project)
        our_turn(other, project, edit())
        return compare_warm(
            settings, lambda: our_turn(world, project, edit()), lambda: our_turn(other, project, edit())
        )


def lent(settings: Settings) -> Iterator[Row]:
    for count in settings.sizes:
        medians = _lent(settings, generated(count).path)
        yield race(f"Warm turn of a small project with {count:,} files lent", medians, "with none")


def _lent(settings: Settings, files: Path) -> Medians:
    with new_world() as world, new_world() as other:
        for each in (world, other):
            each.commit({".gitignore": "node_modules\n"} | dict.fromkeys("abcdef", "text\n"))
        world.call(["cp", "-r", files / "src", "node_modules"])
        edit = three_files(world, world.project)
        world.turn("ls node_modules/*/*")
        our_turn(other, other.project, edit())
        return compare_warm(
            settings, lambda: our_turn(world, world.project, edit()), lambda: our_turn(other, other.project, edit())
        )


def status(settings: Settings) -> Iterator[Row]:
    for project in projects(settings):
        medians = _status(settings, project.path)
        yield race(f"`git status` in a warm turn, {project.label}", medians, "outside")


def _status(settings: Settings, project: Path) -> Medians:
    """Each side's time is taken by the same script, around git alone."""
    script = 'start=$(date +%s%N); test -z "$(git status --porcelain)"; echo $(($(date +%s%N) - start))'
    with new_world() as world:
        let_files_age(settings)
        world.git("status", cwd=project)
        return compare_warm(
            settings,
            lambda: int(printed(world, script, cwd=project)) / 1e9,
            lambda: int(world.call(["sh", "-ec", script], cwd=project).stdout) / 1e9,
        )


def first(settings: Settings) -> Iterator[Row]:
    for project in projects(settings):
        yield race(f"First turn, {project.label}", _first(settings, project.path), SCRIPT, 1)


def _first(settings: Settings, project: Path) -> Medians:
    with new_world() as world:
        let_files_age(settings)
        world.git("status", "--porcelain", cwd=project)
        # This reads every file, which leaves the page cache as warm for us as for git.
        edit = three_files(world, project)

        def ours() -> float:
            seconds = our_turn(world, project, edit())
            remove(world, world.store)
            return seconds

        return compare(
            settings, ours, lambda: scripted_turn(world, FIRST_TURN, project, world.root / "worktree", edit())
        )


def empty(settings: Settings) -> Iterator[Row]:
    with new_world() as world:
        srt, env = tool("srt"), {"PATH": TOOL_PATH}
        assert world.call([srt, "echo", "ran"], env=env).stdout == "ran\n"

        def ours() -> float:
            done = timed(world, [world.binary, "run", "--json", "--no-dir", "true"])
            assert json.loads(done.stdout)["turn"]["exitCode"] == 0
            return done.seconds

        medians = compare_warm(settings, ours, lambda: timed(world, [srt, "true"], env=env).seconds)
        yield race("Empty turn, no project", medians, "`srt true`", 20)


def rollback(settings: Settings) -> Iterator[Row]:
    for project in projects(settings, most_files=20_000):
        medians, target = _rollback(settings, project.path), 2 if project.files >= 20_000 else None
        yield race(f"Rollback of 3 files, {project.label}", medians, "`git reset --hard && git clean -fd`", target)


def _rollback(settings: Settings, project: Path) -> Medians:
    with new_world() as world, kept_worktree(settings, world, project) as worktree:
        editor = three_files(world, project)
        world.cli("sprite", "create", "bench", cwd=project)

        def ours() -> float:
            edit = editor()
            turn = world.turn(edit.command, "--sprite", "bench", cwd=project)
            edit.check_patch(turn["artifacts"]["diff"])
            seconds = timed(world, [world.binary, "rollback", turn["id"]], cwd=project).seconds
            paths = [f"/work/project/{path}" for path in edit.paths]
            assert edit.mark not in world.cli("sprite", "exec", "bench", "--", "cat", *paths).stdout
            return seconds

        def theirs() -> float:
            edit = editor()
            world.call(["sh", "-c", edit.command], cwd=worktree)
            assert edit.is_in(worktree)
            seconds = timed(world, ["sh", "-c", "git reset -q --hard && git clean -qfd"], cwd=worktree).seconds
            assert not edit.is_in(worktree)
            return seconds

        return compare_warm(settings, ours, theirs)
