"""How each agent's events are read, with scripted stand-ins for the CLIs."""

import json

import pytest
from support.agents import output_of, said, stand_in

GIF = b"GIF89a\x01\x00\x01\x00\x00\x00\x00;"
SAYS = {
    "claude": {"type": "assistant", "message": {"content": [{"type": "text", "text": "The answer."}]}},
    "codex": {"type": "item.completed", "item": {"type": "agent_message", "text": "The answer."}},
    "gemini": {"type": "message", "role": "assistant", "content": "The answer."},
    "opencode": {"type": "text", "part": {"text": "The answer."}},
}
SUCCEEDS = {
    "claude": {"type": "result", "subtype": "success", "is_error": False, "result": "The answer."},
    "codex": {"type": "turn.completed"},
    "gemini": {"type": "result", "status": "success"},
    "opencode": {"type": "step_finish", "part": {"reason": "stop"}},
}
FAILS = {
    "claude": {"type": "result", "subtype": "success", "is_error": True, "result": "Overloaded 529"},
    "codex": {"type": "turn.failed", "error": {"message": "Overloaded 529"}},
    "gemini": {"type": "result", "status": "error", "error": {"message": "Overloaded 529"}},
    "opencode": {"type": "error", "error": {"name": "APIError", "data": {"message": "Overloaded 529"}}},
}
each_agent = pytest.mark.parametrize("agent", SAYS)


@pytest.fixture(autouse=True)
def keys(world, serve):
    url = serve().url
    world.env.update(ANTHROPIC_BASE_URL=url, OPENAI_BASE_URL=url, GOOGLE_GEMINI_BASE_URL=url)
    world.env.update(dict.fromkeys(["ANTHROPIC_API_KEY", "OPENAI_API_KEY", "GEMINI_API_KEY"], "dummy-real-key"))


@each_agent
def test_the_answer_is_found_among_noise(world, agent):
    noise = "echo 'not json'; echo '[1]'; printf '\\377\\n'; head -c 5000000 /dev/zero | tr '\\0' x; echo"
    stand_in(world, agent, noise, [{"type": "new-kind"}, SAYS[agent], SUCCEEDS[agent]])
    turn = world.turn(agent, "hi")
    assert (turn["turn"]["status"], turn["answer"]) == ("completed", "The answer.")
    assert "The answer." in world.cli("run", agent, "hi").stdout


@each_agent
@pytest.mark.parametrize(
    "events", [[], [SAYS], [SUCCEEDS, SAYS], [SUCCEEDS, FAILS]], ids=["none", "cut", "resumed", "error"]
)
def test_exit_0_without_a_successful_last_event_is_failed(world, agent, events):
    stand_in(world, agent, "echo partial > work.txt", [event[agent] for event in events])
    turn = world.turn(agent, "hi", expect=1)
    assert (turn["turn"]["status"], turn["turn"]["exitCode"]) == ("failed", 0)
    assert "+partial" in turn["artifacts"]["diff"]


@each_agent
def test_a_successful_last_event_does_not_excuse_a_failing_exit(world, agent):
    stand_in(world, agent, "trap 'exit 7' EXIT", [SAYS[agent], SUCCEEDS[agent]])
    turn = world.turn(agent, "hi", expect=1)
    assert (turn["turn"]["status"], turn["turn"]["exitCode"]) == ("failed", 7)


@each_agent
def test_the_user_is_told_why_the_agent_failed(world, agent):
    stand_in(world, agent, events=[FAILS[agent]])
    assert "Overloaded 529" in world.cli("run", agent, "hi", expect=1).stderr


def test_a_cli_that_dies_at_start_has_its_complaint_shown(world):
    stand_in(world, "claude", "echo 'unknown option --verbose' >&2; exit 1")
    assert "unknown option --verbose" in world.cli("run", "claude", "hi", expect=1).stderr


def test_a_cli_that_quits_in_mid_conversation_is_failed(world):
    stand_in(world, "gemini", "read line", [{"jsonrpc": "2.0", "id": 1, "result": {}}])
    assert world.turn("gemini", "see @README.md", expect=1)["turn"]["status"] == "failed"


@pytest.mark.parametrize(
    "agent, name, data",
    [
        ("gemini", "a.gif", GIF),
        ("claude", "a.png", b"not an image"),
        ("codex", "a.png", b""),
        ("opencode", "a.png", None),
    ],
)
def test_an_image_that_cannot_be_delivered_is_refused_before_the_turn(world, agent, name, data):
    stand_in(world, agent, events=[SUCCEEDS[agent]])
    world.write({} if data is None else {name: data})
    assert "image" in world.cli("run", agent, "hi", "--image", name, expect=2).stderr
    assert json.loads(world.cli("list", "--json").stdout) == []


@pytest.mark.parametrize(
    "args, advice",
    [
        (["cluade", "hi"], "claude"),
        (["codex", "hi"], "npm install -g @openai/codex"),
        (["claude", ""], "prompt"),
        (["opencode", "hi", "--model", "sonnet"], "anthropic/MODEL"),
        (["claude", "hi", "--provider", "openai"], "provider"),
    ],
)
def test_a_turn_that_cannot_start_says_how_to_fix_it(world, args, advice):
    for agent in ("claude", "opencode"):
        stand_in(world, agent)
    # Only the stand-ins and git, so that no CLI of the machine's is found.
    (world.root / "programs/git").symlink_to(world.call(["sh", "-c", "command -v git"]).stdout.strip())
    assert advice in world.cli("run", *args, env={"PATH": str(world.root / "programs")}, expect=2).stderr


def test_a_missing_key_points_subscribers_to_setup_token(world):
    stand_in(world, "claude")
    del world.env["ANTHROPIC_API_KEY"]
    complaint = world.cli("run", "claude", "hi", expect=2).stderr
    assert "ANTHROPIC_API_KEY" in complaint and "claude setup-token" in complaint


def test_a_command_finds_its_model_system_prompt_and_image(world):
    world.write({"a.gif": GIF})
    command = 'echo $RUN_AGENT_MODEL; cat "$RUN_AGENT_SYSTEM_PROMPT_FILE"; cmp $RUN_AGENT_IMAGES a.gif'
    assert (
        said(world, command, "--model", "m1", "--system-prompt", "- be brief", "--image", "a.gif")[1]
        == "m1\n- be brief"
    )


@pytest.mark.parametrize("backend", ["local", "fly"])
@pytest.mark.parametrize(("agent", "prompt"), [("opencode", "hi"), ("gemini", "see @README.md")])
def test_no_pipe_of_ours_lies_where_a_search_would_wait_on_it(world, agent, prompt, backend):
    stand_in(world, agent, '[ "$1" = --version ] || find /work -type p >/work/output')
    world.emulator()
    assert output_of(world, world.turn(agent, prompt, "--backend", backend, expect=1)) == ""
