"""Fly's image has uutils in place of GNU coreutils, so our scripts in a sprite must work with both."""

import hashlib
import json

import pytest
from support.agents import output_of, stand_in
from support.observe import changed
from support.world import TOOLS

FLY = ("--backend", "fly")


@pytest.fixture(autouse=True)
def emulator_with_uutils(world):
    """An emulator's sprites have the programs on its own PATH."""
    program, folder, path = TOOLS / "uutils/bin/coreutils", world.root / "uutils", world.env["PATH"]
    folder.mkdir()
    for name in world.call([program, "--list"]).stdout.split():
        (folder / name).symlink_to(program)
    answer = [{"type": "result", "subtype": "success", "is_error": False, "result": "Done."}]
    script = '[ "$1" != --version ] || exec echo 1.2.3\n~/.claude/skills/s/run >/work/output'
    stand_in(world, "claude", script, answer)
    world.env["PATH"] = f"{folder}:{world.env['PATH']}"
    world.emulator()
    world.env["PATH"] = path
    assert "uutils" in output_of(world, world.turn("tail --version >/work/output", *FLY))


def test_a_turn_with_a_check_and_a_published_file_is_as_it_is_locally(world):
    world.commit({"a b/é": "one\n"})
    world.write({"host.json": json.dumps({"storageDir": str(world.root / "artifacts")})}, world.root)
    arguments = {"action": "publish", "name": "r", "path": "a b/é"}
    call = {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": {"name": "Artifact", "arguments": arguments}}
    agent = f"echo two >>'a b/é'; seq 200000; echo '{json.dumps(call)}' | $RUN_AGENT_ARTIFACT_TOOL >/dev/null"
    args = (agent, "--check", "grep -q two a*/*", "--artifact-host", world.root / "host.json")
    fly, local = world.turn(*args, *FLY), world.turn(*args)
    assert (fly["attestationRef"], fly["changes"]) == (local["attestationRef"], local["changes"])
    digest = "sha256:" + hashlib.sha256(b"one\ntwo\n").hexdigest()
    assert fly["artifacts"]["files"] == [{"path": "artifacts/r", "digest": digest}]


def test_output_is_seen_while_the_command_runs_and_a_deadline_stops_it(world):
    process = world.start("run", "--json", "echo half >>README.md; echo up; sleep 100", *FLY, "--timeout", "4s")
    assert any(line.split()[-1:] == [b"up"] for line in process.stderr)
    assert json.loads(world.cli("list", "--json").stdout)[0]["status"] != "interrupted"
    turn = json.loads(process.communicate(timeout=60)[0])
    assert (turn["stopped"], changed(turn)) == ("deadline", {"README.md": "modified"})


def test_an_agent_gets_its_set_up_and_is_asked_its_version(world):
    world.model([{"text": "unused"}])
    world.write({".claude/skills/s/run": "#!/bin/sh\necho skilled\n"}, world.home)
    (world.home / ".claude/skills/s/run").chmod(0o755)
    turn = world.turn("claude", "hi", *FLY)
    assert output_of(world, turn) == "skilled\n"
    assert '"version": "1.2.3"' in json.dumps(world.statement(turn))
