"""Each command that changes state, with the state that it starts from. A scenario returns the command's arguments."""

import json
import random

from support.observe import start_until_ready

from . import steps

FILES = {"a": "a\n", "dir/b": "b\n", "dir/deep/c": "c\n", "gone/d": "d\n", "swap": "file\n"}
# Its last write is to `precious`, so whoever sees that write knows that all of it was done.
WORK = (
    "echo x >>a; chmod +x dir/b; rm -r gone swap; mkdir -p swap new; ln -s ../a new/link; echo precious >swap/precious"
)
SCENARIOS = {}


def scenario(prepare):
    SCENARIOS[prepare.__name__] = prepare
    return prepare


def box(world):
    world.cli("sprite", "create", "box")


def killed_turn(world):
    running = start_until_ready(world, f"{WORK}; echo ready; sleep 300")
    running.kill()
    running.wait()
    (turn,) = (turn for turn in json.loads(world.cli("list", "--json").stdout) if turn["status"] == "unfinished")
    return turn["id"]


@scenario
def first_run(_):
    return ["run", WORK]


@scenario
def warm_run_with_a_check(world):
    world.turn("echo y >>a", "--check", "true")
    return ["run", WORK, "--check", "test -f swap/precious"]


@scenario
def run_in_a_named_sprite(world):
    box(world)
    return ["run", WORK, "--sprite", "box"]


@scenario
def apply(world):
    return ["apply", world.turn(WORK)["id"]]


@scenario
def apply_reverse(world):
    command = apply(world)
    world.cli(*command)
    return [*command, "--reverse"]


@scenario
def apply_commit(world):
    return [*apply(world), "--commit"]


@scenario
def apply_branch(world):
    return [*apply(world), "--branch", "turn"]


@scenario
def recovery_of_an_apply(world):
    """The apply is killed once all of its old files, and some of its new ones, have been moved."""
    command = apply(world)
    for step in range(1, 200):
        done = steps.run(world, command, steps.KILL, step)
        if done.hit.startswith("renameat2") and (world.project / "new/link").is_symlink():
            return ["list"]
        world.cli("list")
    raise AssertionError("the apply was never caught halfway")


@scenario
def rollback(world):
    box(world)
    return ["rollback", world.turn(WORK, "--sprite", "box")["id"]]


@scenario
def sprite_create(_):
    return ["sprite", "create", "box"]


@scenario
def sprite_destroy(world):
    box(world)
    world.turn(WORK, "--sprite", "box")
    return ["sprite", "destroy", "box"]


@scenario
def export(world):
    return ["export", world.root / "out/receipt", world.turn(f"{WORK}; echo said >/work/output")["id"]]


@scenario
def export_to_an_empty_folder(world):
    (world.root / "out/receipt").mkdir()
    return export(world)


@scenario
def gc(world):
    """It has a pack that is mostly garbage, a failed turn's sprite, a killed turn's, and a warm copy."""
    world.write({"garbage": random.Random(1).randbytes(600_000)})
    world.cli("sprite", "create", "doomed")
    (world.project / "garbage").unlink()
    world.cli("sprite", "destroy", "doomed")
    box(world)
    world.turn("echo failed >a; exit 1", expect=1)
    killed_turn(world)
    world.turn("true")
    return ["gc", "--older-than", "0s"]


@scenario
def doctor_with_a_lost_pack(world):
    world.turn("head -c 600000 /dev/zero | tr '\\0' x >big")
    world.cli("apply")
    for pack in (world.store / "packs").iterdir():
        pack.unlink()
    return ["doctor"]
