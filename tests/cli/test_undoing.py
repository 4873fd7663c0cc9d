"""A failure or an undo never costs other work."""

import json
import signal

import pytest


def cut_short(world, how, *args):
    """Starts a command, and signals it once its agent has left its mark."""
    process = world.start(*args)
    mark = world.store / "sprites/box/root/work/mark"
    world.call(["sh", "-c", f"until [ -e '{mark}' ]; do sleep 0.02; done"], timeout=60)
    process.send_signal(how)
    process.wait()


AGENT = "touch /work/mark; sleep 60"


def inside(world, command):
    return world.cli("sprite", "exec", "box", "--", "sh", "-c", command).stdout


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGKILL])
def test_resume_does_not_undo_later_turns(world, how):
    world.cli("sprite", "create", "box")
    batch = world.root / "batch.jsonl"
    batch.write_text(json.dumps({"agent": AGENT, "task": {"prompt": ""}, "workspace": {"spriteName": "box"}}))
    cut_short(world, how, "batch", batch)
    world.turn("echo precious > mine", "--sprite", "box")
    assert "other turns" in json.loads(world.cli("batch", batch, "--resume", expect=3).stdout)["error"]["message"]
    assert inside(world, "cat mine") == "precious\n"


def test_undoing_an_unfinished_turn_can_be_undone_and_spares_a_later_sprite_of_its_name(world):
    def kill_a_turn():
        cut_short(world, signal.SIGKILL, "run", AGENT, "--sprite", "box")
        return json.loads(world.cli("list", "--json").stdout)[0]["id"]

    world.cli("sprite", "create", "box")
    killed = kill_a_turn()
    inside(world, "echo mine > manual")
    saved_as = json.loads(world.cli("rollback", killed, "--json").stdout)["savedAs"]
    world.cli("rollback", "--sprite", "box", "--checkpoint-comment", saved_as)
    assert inside(world, "cat manual; rm /work/mark") == "mine\n"

    killed = kill_a_turn()
    world.cli("sprite", "destroy", "box")
    world.cli("sprite", "create", "box")
    world.cli("rollback", killed, expect=2)


def test_a_sprite_is_sound_after_a_collection_that_failed(world):
    world.cli("sprite", "create", "box")
    refusal = world.cli(
        "run", "echo one > a; echo '*.log' > .gitignore; truncate -s 5G big", "--sprite", "box", expect=3
    )
    assert "`big`" in refusal.stderr
    inside(world, "rm big")
    world.turn("echo two >> a", "--sprite", "box")
    world.cli("rollback")
    assert inside(world, "cat a") == "one\n"


def test_an_artifact_past_the_limit_is_refused_unread(world):
    assert "16 GiB" in world.cli("run", "truncate -s 17G /work/output", expect=3, timeout=30).stderr
