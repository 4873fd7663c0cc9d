"""The everyday commands, at the usual size and far beyond it, beside their nearest in git."""

import json
from collections.abc import Callable, Iterator
from pathlib import Path

from support.world import World

from ..edits import Edit, Editor, every_file, every_line, our_turn, three_files
from ..fixtures import Project, generated, with_large_text
from ..report import Row, duration, race
from ..scripts import WARM_TURN, kept_worktree, scripted_turn
from ..settings import Settings
from ..timing import Argv, Sample, compare, compare_warm, interleave, timed
from ..workspace import new_world, remove, requests

USUAL_TURNS = 20


def usual(settings: Settings) -> Iterator[Row]:
    project = generated(settings.usual_files, commits=USUAL_TURNS)
    return _scene(settings, f"3 of {project.label} changed", project, three_files, USUAL_TURNS)


def long_history(settings: Settings) -> Iterator[Row]:
    turns = settings.many_turns
    return _scene(settings, f"{turns:,} turns of history", generated(10, commits=turns), three_files, turns)


def big_patch(settings: Settings) -> Iterator[Row]:
    project = generated(settings.patch_files)
    return _scene(settings, f"a patch of {project.label}", project, every_file)


def big_file(settings: Settings) -> Iterator[Row]:
    project = with_large_text(settings.text_bytes)
    return _scene(settings, f"{project.label} rewritten", project, every_line)


def _scene(
    settings: Settings, label: str, fixture: Project, agent: Callable[[World, Path], Editor], history: int = 0
) -> Iterator[Row]:
    with new_world() as world:
        # `apply` writes to the project, so it is a clone.
        project = world.project
        remove(world, project)
        world.git("clone", "-q", fixture.path, project, cwd=world.root)
        if history:
            world.cli("batch", requests(world, "true", history), "--backend", "fake", "--dir", project, timeout=None)
            assert len(json.loads(world.cli("list", "--json").stdout)) == history
        editor = agent(world, project)
        with kept_worktree(settings, world, project) as worktree:
            edit = editor()
            our_turn(world, project, edit)
            turn = json.loads(world.cli("list", "--json", "-n", "1").stdout)[0]["id"]
            scripted_turn(world, WARM_TURN, project, worktree, edit)
            world.git("commit", "-q", "-m", edit.mark, cwd=worktree)
            world.git("tag", "turn", cwd=worktree)
            world.git("reset", "-q", "--hard", "HEAD~", cwd=worktree)

            for command, ours, alternative, theirs in _pairs(world, turn, edit):
                yield race(f"`{command}`, {label}", compare(settings, ours, theirs), f"`{alternative}`")
            (seconds,) = interleave(settings, lambda: timed(world, [world.binary, "verify", turn]).seconds)
            yield Row(f"`verify`, {label}", duration(seconds))
            medians = compare_warm(
                settings,
                lambda: our_turn(world, project, editor()),
                lambda: scripted_turn(world, WARM_TURN, project, worktree, editor()),
            )
            yield race(f"`run`, {label}", medians, "worktree and bubblewrap")


def _pairs(world: World, turn: str, edit: Edit) -> Iterator[tuple[str, Sample, str, Sample]]:
    """The latest turn and the commit tagged `turn` both hold `edit`."""
    binary, folder, patch = world.binary, world.root / "exported", world.root / "turn.patch"
    git_diff = ["git", "diff", "--binary", "turn~", "turn"]
    patch.write_text(world.call(git_diff).stdout)

    def sample(argv: Argv, check: Callable[[str], object]) -> Sample:
        def take() -> float:
            done = timed(world, argv)
            check(done.stdout)
            return done.seconds

        return take

    def mentions(text: str) -> Callable[[str], None]:
        def check(printed: str) -> None:
            assert text in printed, f"`{text}` is not in {printed[:500]}"

        return check

    def exported(_: str) -> None:
        (path,) = folder.glob("*.patch")
        edit.check_patch(path.read_text())
        remove(world, folder)

    def applied(undo: Argv) -> Callable[[str], None]:
        def check(_: str) -> None:
            assert edit.is_in(world.project)
            world.call(undo, timeout=None)

        return check

    def spared(argv: Argv) -> Callable[[str], object]:
        return lambda _: world.call(argv)

    yield (
        "list",
        sample([binary, "list"], mentions(turn[:8])),
        "git log --oneline -50",
        sample(["git", "log", "--oneline", "-50", "turn"], mentions(edit.mark)),
    )
    yield (
        "show",
        sample([binary, "show"], mentions(turn)),
        "git show --stat",
        sample(["git", "show", "--stat", "turn"], mentions(edit.mark)),
    )
    yield "diff", sample([binary, "diff"], edit.check_patch), "git diff --binary", sample(git_diff, edit.check_patch)
    yield (
        "export",
        sample([binary, "export", folder], exported),
        "git format-patch",
        sample(["git", "format-patch", "-1", "-o", folder, "turn"], exported),
    )
    yield (
        "apply",
        sample([binary, "apply"], applied([binary, "apply", "--reverse"])),
        "git apply",
        sample(["git", "apply", patch], applied(["git", "apply", "--reverse", patch])),
    )
    yield (
        "gc",
        sample([binary, "gc"], spared([binary, "verify", turn])),
        "git prune",
        sample(["git", "prune"], spared(["git", "cat-file", "-e", "turn"])),
    )
