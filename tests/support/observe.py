"""Ways to see what a turn did, and what it left."""

import json
import os
import stat
from pathlib import Path


def changed(turn):
    return {file["path"]: file["status"] for file in turn["changes"]["files"]}


def notices(turn):
    return {notice["code"]: notice["message"] for notice in turn["notices"]}


def dependencies(world, turn):
    return world.statement(turn)["predicate"]["buildDefinition"]["resolvedDependencies"]


def listed(world, *args, **options):
    return json.loads(world.cli("list", "--json", *args, **options).stdout)


def gc(world, *args, **options):
    return json.loads(world.cli("gc", "--json", *args, **options).stdout)


def sprites(world):
    return [sprite["name"] for sprite in json.loads(world.cli("sprite", "list", "--json").stdout)]


def printed(world, script, *args, **options):
    """The stdout of a script that is run as a turn, in which every command must succeed."""
    turn = world.turn(f"set -e; {script}", "--keep-transcript", *args, **options)
    return world.cli("show", turn["id"], "--transcript").stdout


def in_sprite(world, name, script, **options):
    return world.cli("sprite", "exec", name, "--", "sh", "-ec", script, **options).stdout


def start_until_ready(world, *args):
    """Starts a turn, and returns its process once the agent has printed the line `ready`."""
    process = world.start("run", "--json", *args)
    for line in process.stderr:
        if line.split()[-1:] == [b"ready"]:
            return process
    raise AssertionError("the turn ended before its agent was ready")


def files_in(folder, leave_out=(b".git",)):
    """Every file and link below a folder as git sees it: its path, to its kind and its bytes."""
    found = {}
    for entry in os.scandir(os.fsencode(folder)):
        if entry.name in leave_out:
            continue
        if entry.is_symlink():
            found[entry.name] = ("link", os.readlink(entry.path))
        elif entry.is_dir():
            found |= {entry.name + b"/" + path: file for path, file in files_in(entry.path, leave_out).items()}
        else:
            kind = "program" if entry.stat().st_mode & stat.S_IXUSR else "file"
            found[entry.name] = (kind, Path(os.fsdecode(entry.path)).read_bytes())
    return found
