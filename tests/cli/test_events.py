"""`run --events`, and the log."""

import json

import pytest


def events(world, *args, **options):
    lines = [json.loads(line) for line in world.cli("run", *args, "--events", **options).stdout.splitlines()]
    assert {line.pop("version") for line in lines} == {1}
    return lines


def test_each_step_is_a_line_and_the_result_is_last(world):
    started, *steps, last = events(world, "echo one; echo two >a", "--check", "cat a")
    assert steps == [{"type": "output", "data": "one"}, {"type": "check-started"}, {"type": "output", "data": "two"}]
    result = last["data"]
    assert started == {"type": "agent-started", "data": {"turn": result["id"], "sprite": result["spriteId"]}}
    assert (last["type"], result["check"]["exitCode"]) == ("result", 0)
    assert result.items() <= json.loads(world.cli("show", "--json").stdout).items()


def test_every_byte_of_a_flood_is_in_a_line_or_counted_as_skipped(world):
    steps = events(world, "seq 100000")
    shown = sum(len(step["data"]) + 1 for step in steps if step["type"] == "output")
    skipped = sum(step["data"] for step in steps if step["type"] == "output-skipped")
    assert skipped > 0 and shown + skipped == sum(len(f"{number}\n") for number in range(1, 100001))


def test_a_line_that_is_cut_says_so(world):
    assert events(world, "printf '%03000d' 0")[1]["data"] == "0" * 2000 + "…"


def test_a_secret_is_masked_in_an_event(world):
    assert events(world, "echo $TOKEN", "--env", "TOKEN=0123456789abcdef")[1] == {"type": "output", "data": "***"}


@pytest.mark.parametrize("args", [["--sprite", "absent"], ["--no-such-flag"], ["--json"]])
def test_an_error_is_the_last_event(world, args):
    [error] = events(world, "true", *args, expect=2)
    assert (error["type"], error["data"]["kind"]) == ("error", "usage")


def test_the_log_has_steps_and_nothing_that_the_user_or_the_agent_wrote(world):
    world.env["TOKEN"] = "0123456789abcdef"
    args = ["run", "cat >/dev/null # private", "private", "--env", "TOKEN", "--json"]
    assert "freeze" not in world.cli(*args).stderr
    for log in [world.cli(*args, "-v"), world.cli("-v", *args), world.cli(*args, env={"RUN_AGENT_LOG": "trace"})]:
        assert all(step in log.stderr for step in ["freeze", "exec", "running git", "sign and store"])
        assert "private" not in log.stderr and world.env["TOKEN"] not in log.stderr
        assert json.loads(log.stdout)["turn"]["status"] == "completed"


def test_the_log_can_be_narrowed_and_a_bad_filter_is_named(world):
    log = world.cli("run", "true", env={"RUN_AGENT_LOG": "run_agent_project=debug"}).stderr
    assert "freeze" in log and "sign and store" not in log
    for bad in "run_agent=loud", "verbose":
        assert "RUN_AGENT_LOG" in world.cli("list", env={"RUN_AGENT_LOG": bad}, expect=2).stderr
