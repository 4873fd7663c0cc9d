"""A turn to apply, for the tests of `apply`."""

from support.evidence import contents

LINES = "".join(f"{number}\n" for number in range(1, 21))
WORK = "sed -i 's/^2$/two/' lines; rm -r old; mkdir -p new/deep; echo new >new/deep/file; echo b >>dir/file"
PATHS = ["dir/file", "lines", "new/deep/file", "old/file"]


def sample_turn(world):
    world.commit({"lines": LINES, "old/file": "old\n", "dir/file": "a\n"})
    return world.turn(WORK, "Spell out two\n\nAnd more.")


def refused(world, *args, **options):
    """The message of an apply that must write nothing."""
    before = contents(world.project), contents(world.project / ".git")
    message = world.cli("apply", *args, expect=1, **options).stderr
    assert (contents(world.project), contents(world.project / ".git")) == before
    return message
