"""Packed repositories with a clean checkout, kept from run to run."""

import platform
import random
import subprocess
import sysconfig
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from support.world import World

from .settings import Settings
from .workspace import ROOT, new_world, remove

Files = Iterable[tuple[str, bytes]]

WORDS = [
    "buffer",
    "client",
    "config",
    "count",
    "error",
    "index",
    "item",
    "key",
    "length",
    "name",
    "node",
    "path",
    "reply",
    "request",
    "state",
    "value",
]
FILES_PER_FOLDER = 25


class Project(NamedTuple):
    label: str
    path: Path
    files: int


def projects(settings: Settings, most_files: int | None = None) -> Iterator[Project]:
    """The generated projects, and then the real one."""
    for count in settings.sizes:
        if most_files is None or count <= most_files:
            yield generated(count)
    yield cloned(settings.repository) if settings.repository else standard_library("email" if settings.quick else "")


def generated(count: int, commits: int = 1) -> Project:
    path = _kept(f"generated-{count}-{commits}", lambda world: _import(world, _sources(count), commits))
    return Project(f"{count:,} files", path, count)


def with_large_text(count: int) -> Project:
    def files() -> Files:
        lines = _lines(random.Random(count))
        text = b"".join(b"%08d%s" % (n, lines[n % len(lines)]) for n in range(count // 30))
        yield "large.txt", text[: count - 1] + b"\n"

    return Project(
        f"one {count / 1e6:g} MB text file", _kept(f"text-{count}", lambda world: _import(world, files())), 1
    )


def standard_library(package: str) -> Project:
    root = Path(sysconfig.get_path("stdlib"), package)
    not_source = {"site-packages", "dist-packages", "__pycache__", "lib-dynload"}

    def files() -> Files:
        for path in sorted(root.rglob("*")):
            name = path.relative_to(root)
            if not_source.isdisjoint(name.parts) and not name.parts[0].startswith("config-") and path.is_file():
                yield str(name), path.read_bytes()

    version = platform.python_version()
    path = _kept(f"python-{version}-{package or 'all'}", lambda world: _import(world, files()))
    return _counted(f"Python {version}'s {package or 'library'}", path)


def cloned(repository: Path) -> Project:
    """The cases add worktrees and objects, so they get a clone."""

    def clone(world: World) -> None:
        remove(world, world.project)
        world.git("clone", "-q", "--no-local", repository, world.project, cwd=world.root, timeout=None)

    with new_world() as world:
        head = world.git("rev-parse", "--short=12", "HEAD", cwd=repository).strip()
    return _counted(f"{repository.name} at {head}", _kept(f"clone-{head}", clone))


def _counted(name: str, path: Path) -> Project:
    with new_world() as world:
        count = world.git("ls-files", "-z", cwd=path).count("\0")
    return Project(f"{name}, {count:,} files", path, count)


def _kept(name: str, build: Callable[[World], None]) -> Path:
    path = ROOT / "fixtures" / name
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        with new_world() as world:
            build(world)
            world.project.rename(path)
    return path.resolve()


def _lines(chance: random.Random) -> list[bytes]:
    shapes = [
        "    {}_{} = {}.get({})\n",
        "    if {}.{} > {}[{}]:\n",
        "def {}_{}({}, {}):\n",
        "    return {}({}, {}_{})\n",
    ]
    return [chance.choice(shapes).format(*chance.choices(WORDS, k=4)).encode() for _ in range(5000)]


def _sources(count: int) -> Files:
    """All differ. Most are 1 or 2 kB, with a tail of larger ones."""
    chance = random.Random(count)
    lines = _lines(chance)
    for n in range(count):
        package, module = divmod(n // FILES_PER_FOLDER, FILES_PER_FOLDER)
        body = chance.choices(lines, k=1 + int(chance.lognormvariate(3.7, 0.8)))
        yield f"src/package{package}/module{module}/{chance.choice(WORDS)}_{n}.py", b"# %d\n%s" % (n, b"".join(body))


def _import(world: World, files: Files, commits: int = 1) -> None:
    remove(world, world.project)
    world.git("init", "-q", world.project, cwd=world.root)
    argv = ["git", "-c", "fastimport.unpackLimit=0", "-c", "pack.compression=1", "fast-import", "--quiet"]
    process = world.spawn(argv, stdin=subprocess.PIPE)
    for n in range(commits):
        process.stdin.write(b"commit refs/heads/main\ncommitter b <b@example.invalid> %d +0000\n" % (1_700_000_000 + n))
        process.stdin.write(b"data 7\nchange\n")
        for name, contents in [("VERSION", b"%d\n" % n)] if n else files:
            process.stdin.write(b"M 100644 inline %s\ndata %d\n%s\n" % (name.encode(), len(contents), contents))
    _, errors = process.communicate()
    assert process.returncode == 0, errors
    world.git("reset", "-q", "--hard", timeout=None)
