"""`fountain:NAME`, against a mock of fountain's API and stand-ins for the CLIs."""

import hashlib
import json
from types import SimpleNamespace
from urllib.parse import parse_qs, urlsplit

import pytest
from support.agents import output_of, stand_in

AGENT_ID, ENVIRONMENT_ID = "11111111-2222-3333-4444-555555555555", "aaaaaaaa-2222-3333-4444-555555555555"
NAME, TOKEN, SYSTEM = "Code review & fix", "dummy-fountain-token", "Review with care."
SUCCESS = [
    {"type": "message", "role": "assistant", "content": "Done."},
    {"type": "result", "subtype": "success", "is_error": False, "status": "success"},
    {"type": "turn.completed"},
    {"type": "step_finish", "part": {"reason": "stop"}},
]


@pytest.fixture
def fountain(world, serve):
    """Its `agent` and `environment` may be changed. Each stand-in shows its inputs, then runs $SCRIPT."""
    agent = {"id": AGENT_ID, "name": NAME, "runtime": "claude", "model": "anthropic/m1", "system": SYSTEM}
    agent.update(environment_id=ENVIRONMENT_ID, skills=[], a_newer_field=1)
    state = SimpleNamespace(agent=agent, environment={"networking_type": "unrestricted"}, failure={})

    def respond(request):
        url = urlsplit(request.path)
        if request.headers["authorization"] != f"Bearer {TOKEN}":
            return request.reply({"error": "unauthorized", "reason": "api_key_invalid"}, 401)
        if url.path in state.failure:
            return request.reply(*state.failure[url.path])
        search = parse_qs(url.query).get("search", [""])[0].lower()
        alike = [{**agent, "name": name, "runtime": "other"} for name in (NAME.upper(), f"{NAME} 2")]
        data = {
            "/api/agents": [found for found in [*alike, agent] if search in found["name"].lower()],
            f"/api/agents/{AGENT_ID}": agent,
            f"/api/environments/{ENVIRONMENT_ID}": state.environment,
        }.get(url.path)
        request.reply({"data": data}, 404 if data is None else 200)

    model = serve().url
    world.env.update(FOUNTAIN_ENDPOINT=serve(respond).url, FOUNTAIN_TOKEN=TOKEN)
    world.env.update(ANTHROPIC_BASE_URL=model, OPENAI_BASE_URL=model, GOOGLE_GEMINI_BASE_URL=model)
    world.env.update(dict.fromkeys(["ANTHROPIC_API_KEY", "OPENAI_API_KEY", "GEMINI_API_KEY"], "dummy-real-key"))
    script = '{ echo "${0##*/} $* "; env; grep -rh . /work/.turn; sh -c "$SCRIPT"; } > /work/output 2>&1'
    for runtime in ("claude", "codex", "gemini", "opencode"):
        stand_in(world, runtime, script, SUCCESS)
    return state


@pytest.mark.parametrize(
    "reference, runtime, model, passed",
    [
        (NAME, "claude", "anthropic/m1", "m1"),
        (AGENT_ID, "codex", "openai/m2", "m2"),
        (NAME, "gemini", "google/m3", "m3"),
        (NAME, "opencode", "openai/m4", "openai/m4"),
    ],
)
def test_an_agent_resolves_to_facts_that_are_used_and_attested(world, fountain, reference, runtime, model, passed):
    fountain.agent.update(runtime=runtime, model=model)
    turn = world.turn(f"fountain:{reference}", "hi")
    output, statement = output_of(world, turn), world.statement(turn)
    assert output.startswith(f"{runtime} ") and f"--model={passed} " in output and SYSTEM in output
    assert statement["predicate"]["buildDefinition"]["externalParameters"]["fountain"] == {
        "id": AGENT_ID,
        "name": NAME,
        "runtime": runtime,
        "model": model,
        "systemPromptDigest": "sha256:" + hashlib.sha256(SYSTEM.encode()).hexdigest(),
        "networking": "unrestricted",
        "allowedHosts": [],
    }
    assert TOKEN not in output + json.dumps(statement) and SYSTEM not in json.dumps(statement)


def test_flags_win_over_fountain(world, fountain):
    output = output_of(world, world.turn(f"fountain:{NAME}", "hi", "--model", "mine", "--system-prompt", "My own."))
    assert "--model=mine " in output and "My own." in output and SYSTEM not in output


@pytest.mark.parametrize(
    "networking, listed, reached",
    [("limited", True, True), ("limited", False, False), ("unrestricted", True, False), (None, False, False)],
)
def test_only_a_limited_environments_list_opens_hosts(world, fountain, serve, networking, listed, reached):
    server, other = serve(), serve()
    fountain.agent["environment_id"] = networking and ENVIRONMENT_ID
    config = {"allowed_hosts": [server.address]} if listed else None
    fountain.environment = {"networking_type": networking, "networking_config": config}
    turn = world.turn(f"fountain:{NAME}", "hi", "--env", f"SCRIPT=curl -s --noproxy '' {server.url} {other.url}")
    assert (len(server.requests), other.requests) == (reached, [])
    assert other.address in world.observed(turn, "egress")["refused"]


@pytest.mark.parametrize(
    "path, reply",
    [
        ("/api/agents", ({"error": "slow down"}, 429)),
        ("/api/agents", ("<html>", 200)),
        (f"/api/environments/{ENVIRONMENT_ID}", ({}, 500)),
        (f"/api/environments/{ENVIRONMENT_ID}", ({}, 404)),
        (f"/api/environments/{ENVIRONMENT_ID}", ({"data": {"networking_type": "new"}}, 200)),
    ],
)
def test_a_failed_lookup_is_an_error_and_starts_nothing(world, fountain, path, reply):
    fountain.failure[path] = reply
    assert "fountain" in world.cli("run", f"fountain:{NAME}", "hi", expect=3).stderr
    assert json.loads(world.cli("list", "--json").stdout) == []


@pytest.mark.parametrize(
    "reference, token, code, advice",
    [
        ("Code review", TOKEN, 2, "no agent `Code review`"),
        (ENVIRONMENT_ID, TOKEN, 2, "no agent"),
        (NAME.upper(), TOKEN, 2, "runtime `other`"),
        (NAME, "", 2, "FOUNTAIN_TOKEN"),
        (NAME, "dummy-revoked", 3, "FOUNTAIN_TOKEN"),
    ],
)
def test_a_wrong_name_or_token_is_named(world, fountain, reference, token, code, advice):
    complaint = world.cli("run", f"fountain:{reference}", "hi", env={"FOUNTAIN_TOKEN": token}, expect=code).stderr
    assert advice in complaint and "dummy-" not in complaint


@pytest.mark.parametrize(
    ("url", "key", "strays"),
    [
        ("FOUNTAIN_BASE_URL", "FOUNTAIN_API_KEY", {}),
        ("FOUNTAIN_BASE_URL", "FOUNTAIN_TOKEN", {}),
        ("FOUNTAIN_ENDPOINT", "FOUNTAIN_API_KEY", {}),
        ("FOUNTAIN_BASE_URL", "FOUNTAIN_API_KEY", {"FOUNTAIN_TOKEN": "other", "FOUNTAIN_ENDPOINT": ""}),
        ("FOUNTAIN_BASE_URL", "FOUNTAIN_API_KEY", {"FOUNTAIN_ENDPOINT": "http://127.0.0.1:1"}),
        (
            "FOUNTAIN_ENDPOINT",
            "FOUNTAIN_TOKEN",
            {"FOUNTAIN_BASE_URL": "http://127.0.0.1:1", "FOUNTAIN_API_KEY": "other"},
        ),
    ],
)
def test_fountains_own_variables_count_and_each_key_goes_to_its_own_server(world, fountain, url, key, strays):
    variables = {url: world.env.pop("FOUNTAIN_ENDPOINT"), key: world.env.pop("FOUNTAIN_TOKEN")}
    assert SYSTEM in output_of(world, world.turn(f"fountain:{NAME}", "hi", env=variables | strays))
