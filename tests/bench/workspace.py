"""Where the benchmark works, and the programs that it runs."""

import hashlib
import json
import shutil
import socketserver
import tempfile
import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager
from functools import cache
from pathlib import Path

from support.world import NODE, REPOSITORY, TOOLS, World

ROOT = REPOSITORY / "target/bench"
TOOL_PATH = (
    f"{TOOLS}/conda/bin:{TOOLS}/npm/node_modules/.bin:{TOOLS}/venv/bin:{NODE.parent}:/usr/local/bin:/usr/bin:/bin"
)


@cache
def tool(name: str) -> str:
    path = shutil.which(name, path=TOOL_PATH)
    assert path, f"`{name}` is missing; run tests/interop/install, or install it from your distribution"
    return path


@contextmanager
def new_world() -> Iterator[World]:
    """It is on the fixtures' disk, since /tmp may be in memory."""
    (ROOT / "tmp").mkdir(parents=True, exist_ok=True)
    with closing(World(Path(tempfile.mkdtemp(dir=ROOT / "tmp")).resolve())) as world:
        world.git("config", "--global", "gc.auto", "0")
        yield world


def remove(world: World, path: Path) -> None:
    world.call(["rm", "-rf", path], cwd=world.root)


@contextmanager
def receipt(world: World, result: str) -> Iterator[Path]:
    """The exported receipt of the turn that printed `result`."""
    folder = world.root / "receipt"
    world.cli("export", folder, json.loads(result)["id"])
    yield folder
    remove(world, folder)


@contextmanager
def serving(server: socketserver.TCPServer) -> Iterator[str]:
    """Yields its URL."""
    with server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_address[1]}"
        finally:
            server.shutdown()


def requests(world: World, agent: str, count: int) -> Path:
    """A file for `batch`."""
    path = world.root / "requests.jsonl"
    path.write_text("".join(json.dumps({"agent": agent, "task": {"prompt": f"task {n}"}}) + "\n" for n in range(count)))
    return path


def zeros(count: int) -> str:
    return f"head -c {count} /dev/zero"


@cache
def digest_of_zeros(count: int) -> str:
    digest, block = hashlib.sha256(), bytes(1 << 20)
    for start in range(0, count, len(block)):
        digest.update(block[: count - start])
    return digest.hexdigest()
