"""Text that is hard to compare or to merge, beside git."""

import random
from collections.abc import Iterator

from ..report import Row, race
from ..settings import Settings
from ..timing import Medians, compare, timed
from ..workspace import new_world


def few_lines(settings: Settings) -> Iterator[Row]:
    for lines in settings.table_lines:
        yield race(
            f"A turn that rewrites {lines:,} lines of four kinds", _few_lines(settings, lines), "`git diff` alone"
        )


def _few_lines(settings: Settings, lines: int) -> Medians:
    chance = random.Random(7)
    with new_world() as world:
        world.commit({name: "".join(chance.choices(["a\n", "b\n", "c\n", "d\n"], k=lines)) for name in ("old", "new")})

        def ours() -> float:
            seconds = timed(world, [world.binary, "run", "cp new old"]).seconds
            world.git("apply", "--check", input=world.cli("diff").stdout)
            return seconds

        return compare(
            settings, ours, lambda: timed(world, ["git", "diff", "--no-index", "old", "new"], expect=1).seconds
        )


def merge(settings: Settings) -> Iterator[Row]:
    for lines in settings.table_lines:
        label = f"`apply --merge`, {lines:,} lines with a tenth changed on each side"
        yield race(label, _merge(settings, lines), "`git merge-file`")


def _merge(settings: Settings, lines: int) -> Medians:
    def text(*changed: int) -> str:
        return "".join(f"{'new' if number % 10 in changed else 'line'} {number}\n" for number in range(lines))

    with new_world() as world:
        world.commit({"file": text(), "base": text(), "theirs": text(5)})
        world.turn("cp theirs file")

        def sample(*argv: str) -> float:
            world.write({"file": text(0)})
            seconds = timed(world, argv).seconds
            assert (world.project / "file").read_text() == text(0, 5)
            return seconds

        return compare(
            settings,
            lambda: sample(str(world.binary), "apply", "--merge"),
            lambda: sample("git", "merge-file", "file", "base", "theirs"),
        )
