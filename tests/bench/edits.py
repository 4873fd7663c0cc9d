"""The agents that both sides run, and the checks that they ran."""

import json
import re
import secrets
import shlex
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from support.world import World

from .timing import timed


class Edit(NamedTuple):
    """`command` writes `mark` to `paths`. Each mark is new, so that no store has the result already."""

    command: str
    mark: str
    paths: list[str]

    def check_patch(self, patch: str) -> None:
        named = re.findall(r"^diff --git a/(\S+) ", patch, re.MULTILINE)
        assert sorted(named) == sorted(self.paths), f"the patch names {len(named)} files: {named[:5]}"
        assert patch.count(self.mark) >= len(self.paths), "the patch lacks the edit"

    def is_in(self, folder: Path) -> bool:
        return all(self.mark.encode() in (folder / path).read_bytes() for path in self.paths)


Editor = Callable[[], Edit]


def three_files(world: World, project: Path) -> Editor:
    """Appends a line to three text files that lie far apart."""
    names = world.git("grep", "-Ilz", "-e", ".", cwd=project).split("\0")
    names = [name for name in names if re.fullmatch(r"\w[\w./-]*", name, re.ASCII)]
    assert len(names) >= 3, f"{project} has fewer than three text files"
    paths = [names[len(names) * sixths // 6] for sixths in (1, 3, 5)]
    return _editor(f'for file in {shlex.join(paths)}; do echo "# MARK" >> "$file"; done', paths)


def every_file(world: World, project: Path) -> Editor:
    """Appends a line to each file of a generated project."""
    command = 'for file in src/*/*/*; do echo "# MARK" >> "$file"; done'
    return _editor(command, world.git("ls-files", cwd=project).split())


def every_line(world: World, project: Path) -> Editor:
    """Changes each line of the project's only file."""
    (path,) = world.git("ls-files", cwd=project).split()
    return _editor(f'{{ echo "# MARK"; tr 0 o < {path}; }} > new && mv new {path}', [path])


def _editor(template: str, paths: list[str]) -> Editor:
    def edit() -> Edit:
        mark = f"edit-{secrets.token_hex(6)}"
        return Edit(template.replace('"# MARK"', f'"# {mark}"'), mark, paths)

    return edit


def our_turn(world: World, project: Path, edit: Edit) -> float:
    done = timed(world, [world.binary, "run", "--json", edit.command], cwd=project)
    result = json.loads(done.stdout)
    edit.check_patch(result["artifacts"].get("diff") or world.cli("diff", result["id"]).stdout)
    return done.seconds
