"""Two real agents that we have no code for, defined in the config file as the manual shows."""

import json
import re

import pytest
from support.observe import changed, dependencies
from support.real_agents import DONE, configure, search_for, sent, use_real_agents
from support.world import REPOSITORY

KEY = "dummy-acp-key-7730"
DEFINITIONS = re.search(
    r"^\[agents\..*?(?=^END)", (REPOSITORY / "docs/agents.md").read_text(), re.MULTILINE | re.DOTALL
)[0]
AGENTS = {
    "qwen": ("some-model", "0.35.1", ".qwen/QWEN.md"),
    "claude-acp": ("claude-sonnet-4-5", "0.119.2", ".claude/CLAUDE.md"),
}


@pytest.fixture(autouse=True)
def real_agents(world):
    use_real_agents(world)
    configure(world, DEFINITIONS)


@pytest.mark.parametrize(("agent", "backend"), [("qwen", "local"), ("claude-acp", "local"), ("claude-acp", "fly")])
def test_a_defined_agent_does_a_whole_turn(world, agent, backend):
    model, version, instructions = AGENTS[agent]
    world.emulator()
    world.write({instructions: "Own rule 6113."}, world.home)
    world.write({"host.json": json.dumps({"storageDir": str(world.root / "artifacts")})}, world.root)
    # Qwen names an MCP tool only once the model has searched for it.
    search = [{"tool": "tool_search", "args": {"query": "artifact"}}] * (agent == "qwen")
    requests = world.model([{"shell": f"echo ran > shell.txt; {search_for(KEY)}"}, *search, DONE], KEY)
    flags = ["--model", model, "--system-prompt", "House rule 4420.", "--artifact-host", world.root / "host.json"]

    turn = world.turn(agent, "Tidy up.", *flags, "--backend", backend)

    assert (turn["answer"], turn["notices"], changed(turn)) == (DONE["text"], [], {"shell.txt": "added"})
    for text in ("Tidy up.", "Own rule 6113.", "House rule 4420.", "mcp__artifact__Artifact", "key-found-in-0-files"):
        assert sent(requests(), text), text
    assert turn["usage"]["models"] == [model]
    assert {"version": version} in [found.get("annotations") for found in dependencies(world, turn)]


@pytest.mark.parametrize("agent", AGENTS)
def test_a_refused_key_is_a_failed_turn(world, agent):
    world.model([{"status": 401, "message": "Incorrect key"}], KEY)
    turn = world.turn(agent, "Tidy up.", "--model", AGENTS[agent][0], expect=1)
    assert turn["turn"]["status"] == "failed" and turn["failure"]
