"""Real toolchains for a world, registries for them on loopback, and the comparison of inside with outside."""

import io
import json
import mimetypes
import os
import shutil
import tarfile
import zipfile
from pathlib import Path
from urllib.parse import unquote, urlsplit

from support.loopback import Handler
from support.observe import changed, files_in, printed
from support.world import NOBODY, TOOLS, World, temporary_root

TOOLCHAINS = TOOLS / "toolchains"
SECRET = "dummy-registry-secret"


def ordinary_world():
    """For a fixture: yields a world whose user is not root."""
    world = World(temporary_root(), NOBODY if os.geteuid() == 0 else None)
    yield world
    world.close()


def put_on_path(world, folder):
    assert folder.is_dir(), f"{folder} is missing: run tests/interop/install-toolchains"
    world.env["PATH"] = f"{folder}:{world.env['PATH']}"


def use(world, name):
    """Gives the user a toolchain that `install-toolchains` installed."""
    put_on_path(world, TOOLCHAINS / name / "bin")


def use_the_machines(world, program):
    found = shutil.which(program)
    assert found, f"these tests need `{program}`"
    put_on_path(world, Path(found).parent)


def write_programs(world, programs):
    """Writes executable files, by path, in the user's home."""
    world.write(programs, world.home)
    for path in programs:
        (world.home / path).chmod(0o755)


def outside(world, script, **options):
    """The stdout of a script that the user runs, in which every command must succeed."""
    return world.call(["sh", "-ec", script], **options).stdout


def users_files(world):
    return {
        (folder.name, path): file
        for folder in (world.home, world.project)
        for path, file in files_in(folder, leave_out=()).items()
    }


def on_both_sides(world, script, *flags, outside_env=None):
    """Runs a script in a turn and as the user, and returns its stdout.

    Both runs must succeed, print the same, and change the same paths of the project. The turn must leave the user's
    home and project as they were. It therefore goes first, so that both runs start from the same caches.
    """
    world.commit()
    before = users_files(world)
    ran = world.cli("run", "--json", f"set -e; {script}", "--keep-transcript", *flags, expect=None)
    after = users_files(world)
    touched = sorted(path for path in before.keys() | after.keys() if before.get(path) != after.get(path))
    assert not touched, f"the turn changed the user's files: {touched}"

    expected = outside(world, script, env=outside_env)
    status = world.git("status", "--porcelain", "--untracked-files=all", "--no-renames")

    assert ran.returncode == 0, f"it works outside, but inside:\n{ran.stderr}"
    turn = json.loads(ran.stdout)
    output = world.cli("show", turn["id"], "--transcript").stdout
    assert output == expected, f"it printed {expected!r} outside, but {output!r} inside"
    paths = sorted(line[3:] for line in status.splitlines())
    assert sorted(changed(turn)) == paths, f"it changed {paths} outside, but {changed(turn)} inside"
    return expected


def assert_secret_stays_outside(world):
    """`SECRET` is in the user's home, and a turn finds it in no file or variable."""
    # The brackets keep the search from finding its own command.
    pattern = f"'[{SECRET[0]}]{SECRET[1:]}'"
    search = f'grep -rls {pattern} "$HOME" {world.home} . || true; env | grep {pattern} || true'
    assert outside(world, search), "the search finds nothing even outside"
    found = printed(world, search)
    assert not found, f"the secret is visible inside:\n{found}"


class FileHandler(Handler):
    def do_HEAD(self):
        self.answer()


def serve_files(serve):
    """Starts a server of the text or bytes that are later put, by path, in its `files`."""

    def respond(request):
        path = unquote(urlsplit(request.path).path).lstrip("/")
        page = f"{path}index.html"
        path = page if page in server.files else path
        body = server.files.get(path, b"")
        body = body.encode() if isinstance(body, str) else body
        headers = {"Content-Length": len(body), "Content-Type": mimetypes.guess_type(path)[0] or "application/json"}
        request.reply(b"" if request.command == "HEAD" else body, 200 if path in server.files else 404, headers)

    server = serve(respond)
    server.files, server.RequestHandlerClass = {}, FileHandler
    return server


def tar_of(files):
    """A gzipped tar archive of texts, by path."""
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w:gz") as archive:
        for path, text in files.items():
            entry = tarfile.TarInfo(path)
            entry.size, entry.mtime = len(text.encode()), 1_000_000_000
            archive.addfile(entry, io.BytesIO(text.encode()))
    return packed.getvalue()


def zip_of(files):
    packed = io.BytesIO()
    with zipfile.ZipFile(packed, "w") as archive:
        for path, contents in files.items():
            archive.writestr(path, contents)
    return packed.getvalue()
