"""The real CLIs on each kind of provider. Only llama.cpp is real; the others are the scripted model."""

import subprocess
import urllib.request

import pytest
from support.fly import wait_until
from support.observe import changed
from support.real_agents import DONE, configure, headers_of, search_for, sent, use_real_agents
from support.world import TOOLS

KEY = "dummy-provider-key-5521"
SCRIPT = [{"shell": f"echo ran > shell.txt; {search_for(KEY)}"}, DONE]


@pytest.fixture(autouse=True)
def real_agents(world):
    use_real_agents(world)


def scripted(world):
    """The model's URL and its log, with no maker's variable left set."""
    before = dict(world.env)
    requests = world.model(SCRIPT)
    url, world.env = world.env["ANTHROPIC_BASE_URL"], before
    return url, requests


def assert_whole_turn(world, turn, requests, provider):
    assert (turn["answer"], turn["notices"], changed(turn)) == (DONE["text"], [], {"shell.txt": "added"})
    assert sent(requests, "key-found-in-0-files")
    seen = world.observed(turn, "model-calls")
    assert (seen["inputTokens"], seen["uncountedReplies"], seen["removed"]) == (100 * len(requests), 0, [])
    assert world.statement(turn)["predicate"]["buildDefinition"]["externalParameters"]["provider"] == provider


@pytest.mark.parametrize(
    ("agent", "flags", "route"),
    [
        ("claude", ["--provider", "team", "--model", "maker/m"], "/team/v1/messages"),
        ("codex", ["--provider", "team", "--model", "maker/m"], "/team/v1/responses"),
        ("opencode", ["--model", "team/maker/m"], "/team/v1/chat/completions"),
        ("opencode", ["--provider", "team", "--model", "anthropic/m"], "/team/v1/chat/completions"),
    ],
)
def test_a_gateway_from_the_config_file(world, agent, flags, route):
    url, requests = scripted(world)
    definition = f'api = ["openai", "anthropic"]\nbase-url = "{url}/team/v1"\nkey-variable = "TEAM_KEY"'
    configure(world, f'[providers.team]\n{definition}\nheaders = {{ X-Team = "payments" }}')
    turn = world.turn(agent, "hi", *flags, env={"TEAM_KEY": KEY})
    assert_whole_turn(world, turn, requests(), "team")
    for request in requests():
        assert (request["path"].split("?")[0], request["body"]["model"]) == (route, flags[-1].removeprefix("team/"))
        assert headers_of(request).items() >= {"authorization": f"Bearer {KEY}", "x-team": "payments"}.items()


@pytest.mark.parametrize("agent", ["claude", "codex", "opencode"])
def test_with_the_key_in_the_sprite_the_agent_sends_the_headers_itself(world, agent):
    world.emulator()
    url, requests = scripted(world)
    definition = f'api = ["openai", "anthropic"]\nbase-url = "{url}/v1"\nkey-command = "echo {KEY}"'
    configure(world, f'[providers.team]\n{definition}\nheaders = {{ X-Team = "payments" }}')
    turn = world.turn(agent, "hi", "--provider", "team", "--model", "m", "--backend", "fly", "--key-in-sprite")
    assert (turn["answer"], world.observed(turn, "sandbox")["modelKeyInSprite"]) == (DONE["text"], True)
    assert headers_of(requests()[-1]).items() >= {"authorization": f"Bearer {KEY}", "x-team": "payments"}.items()


@pytest.mark.parametrize(
    ("agent", "provider", "flags", "route"),
    [
        ("claude", "bedrock", [], "/model/eu.anthropic."),
        ("claude", "bedrock-mantle", [], "/v1/messages"),
        ("codex", "bedrock", [], "/responses"),
        ("opencode", "bedrock", ["--model", "amazon-bedrock/anthropic.claude-sonnet-4-6"], "/model/eu.anthropic."),
        ("claude", "vertex", [], "/v1/projects/ours/locations/global/publishers/anthropic/models/"),
        (
            "gemini",
            "vertex",
            ["--model", "gemini-2.5-pro"],
            "/v1beta1/projects/ours/locations/global/publishers/google/",
        ),
        ("opencode", "vertex", [], "/v1beta1/projects/ours/locations/global/publishers/google/"),
    ],
)
def test_bedrock_and_vertex(world, agent, provider, flags, route):
    url, requests = scripted(world)
    key = f'key-command = "echo {KEY}"' if provider == "vertex" else ""
    configure(world, f'[providers.{provider}]\nbase-url = "{url}"\n{key}')
    variables = {"AWS_BEARER_TOKEN_BEDROCK": KEY, "AWS_REGION": "eu-west-1", "GOOGLE_CLOUD_PROJECT": "ours"}
    turn = world.turn(agent, "hi", "--provider", provider, *flags, env=variables)
    assert_whole_turn(world, turn, requests(), provider)
    for request in requests():
        assert request["path"].startswith(route)
        assert headers_of(request)["authorization"] == f"Bearer {KEY}"


def test_claudes_own_switch_chooses_bedrock(world):
    url, requests = scripted(world)
    variables = {"CLAUDE_CODE_USE_BEDROCK": "1", "ANTHROPIC_BEDROCK_BASE_URL": url, "AWS_BEARER_TOKEN_BEDROCK": KEY}
    turn = world.turn("claude", "hi", env=variables | {"ANTHROPIC_MODEL": "us.anthropic.own-choice"})
    assert_whole_turn(world, turn, requests(), "bedrock")
    assert requests()[-1]["path"] == "/model/us.anthropic.own-choice/invoke-with-response-stream"


def is_healthy(url):
    try:
        return urllib.request.urlopen(url).status == 200
    except OSError:
        return False


def test_a_whole_turn_on_a_real_llama_cpp(world):
    """The model is too small to use a tool, so this shows that the turn, its stream and its count are whole."""
    server = [TOOLS / "llama/bin/llama-server", "--model", TOOLS / "llama/small.gguf", "--port", "8080", "--jinja"]
    # The prompt has the date and a random folder in it, and with some of those so small a model would never stop.
    server += ["--grammar", 'root ::= "Answer: " [A-Za-z ]{1,40} "."']
    with (world.root / "llama.log").open("w") as log:
        world.spawn(
            [*server, "--ctx-size", "8192", "--parallel", "1", "--temp", "0", "--metrics"],
            stdout=log,
            stderr=subprocess.STDOUT,
        )
    wait_until(lambda: is_healthy("http://127.0.0.1:8080/health"))
    # A short prompt and no tools spare two cores some minutes.
    world.commit(
        {"opencode.json": '{"agent": {"build": {"prompt": "Answer in one sentence.", "permission": {"*": "deny"}}}}'}
    )

    turn = world.turn("opencode", "What is the capital of France?", "--model", "llama.cpp/small")

    assert turn["answer"].startswith("Answer: ")
    metrics = urllib.request.urlopen("http://127.0.0.1:8080/metrics").read().decode().splitlines()
    served = dict(line.split() for line in metrics if not line.startswith("#"))
    assert (turn["usage"]["inputTokens"], turn["usage"]["outputTokens"], turn["usage"]["uncountedReplies"]) == (
        int(served["llamacpp:prompt_tokens_total"]),
        int(served["llamacpp:tokens_predicted_total"]),
        0,
    )
    world.cli("export", world.root / "receipt")
    world.cli("verify", world.root / "receipt")
