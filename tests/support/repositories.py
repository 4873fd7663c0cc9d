"""Repositories as people have them, and comparing git in a sandbox with git outside."""

import tempfile
from pathlib import Path

from support.evidence import export, verify
from support.observe import printed
from support.world import TOOLS

PASSED = ("passed", set())
LFS = "git lfs install >/dev/null; git lfs track '*.bin' >/dev/null; seq 500 >model.bin"
GIT_CRYPT = """git-crypt init >/dev/null 2>&1; echo 'conf filter=git-crypt diff=git-crypt' >>.gitattributes
    echo "git-crypt's diff shows nothing of a shorter file" >conf"""
# It stands for any filter that run-agent does not know. Its own inverse undoes it.
ROT13 = "tr A-Za-z N-ZA-Mn-za-m"
OTHER_FILTER = f"""git config filter.rot.clean '{ROT13}'; git config filter.rot.smudge '{ROT13}'
    echo '*.rot filter=rot' >>.gitattributes; echo plain >a.rot"""
CRLF = r"echo '*.bat text eol=crlf' >>.gitattributes; printf 'one\r\n' >run.bat"
AUTOCRLF = r"git config --global core.autocrlf true; printf 'one\r\n' >a.txt"
UTF_16 = "echo '*.rc text working-tree-encoding=UTF-16LE' >>.gitattributes; echo one | iconv -t UTF-16LE >a.rc"
SPARSE = "mkdir app lib; echo one | tee app/a >lib/b; git add -A; git commit -qm two; git sparse-checkout set app"
SUBMODULE = """git config --global protocol.file.allow always; git clone -q . ../library
    git submodule add -q "file://$(dirname "$PWD")/library" lib"""


def shell(world, script, **options):
    """The output of a script that runs outside any sandbox, and has git-lfs and git-crypt."""
    programs = TOOLS / "git/bin"
    assert programs.is_dir(), "run `make test`, which installs git-lfs and git-crypt"
    if str(programs) not in world.env["PATH"]:
        world.env["PATH"] += f":{programs}"
    return world.call(["sh", "-ec", script], **options).stdout


def commit_after(world, script):
    shell(world, f"{script}\ngit add -A; git commit -q --allow-empty -m setup")


def same_inside(world, command, *args, **options):
    """Runs a command in a turn and then outside. Returns what both printed."""
    inside, outside = printed(world, command, *args, **options), shell(world, command, **options)
    assert inside == outside
    return outside


def clone(world, *options, origin=None):
    folder = Path(tempfile.mkdtemp(dir=world.root, prefix="clone-"))
    world.git("clone", "-q", *options, f"file://{origin or world.project}", folder)
    return folder


def gate(world, folder, *args, turn=None):
    """What a stranger with the public key finds in a clone whose last commit is the turn's."""
    key, name = world.root / "agent.pub", f"receipt-{len(world.started)}"
    key.write_text(world.cli("key").stdout)
    receipt = export(world, *([turn["id"]] if turn else []), name=name)
    stranger = {"cwd": folder, "env": {"RUN_AGENT_HOME": str(world.root / "stranger")}}
    return verify(world, receipt, "--key", key, "--tree", ".", "--base", "HEAD~", *args, **stranger)
