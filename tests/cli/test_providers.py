"""Providers and agents from the config file, with curl and stand-ins. The rules are tested beside their code."""

import json

import pytest
from support.agents import notices, said, stand_in

USAGE = {"usage": {"prompt_tokens": 100, "completion_tokens": 20}}
ASK = """curl -s -d '{"model": "m"}' $OPENAI_BASE_URL/chat/completions"""
OWN = ("--provider", "own")


def configure(world, text):
    world.write({".config/run-agent/config.toml": text}, world.home)


@pytest.fixture
def expiring(world, serve):
    """A provider that takes each key twice. Its command prints the next key, and counts its runs in `~/runs`."""

    def respond(request):
        key = request.headers["authorization"]
        uses = sum(earlier.headers["authorization"] == key for earlier in server.requests)
        request.reply(USAGE) if uses <= 2 else request.reply(f"{key} has expired", 401)

    server = serve(respond)
    command = "[ ! -e logged-out ] || { echo log in first >&2; exit 1; }; echo >>runs; echo dummy-key-$(wc -l <runs)"
    configure(world, f'[providers.own]\nbase-url = "{server.url}/v1"\nkey-command = "{command}"')
    return server


def test_a_key_command_runs_again_when_its_key_expires_and_the_agent_never_notices(world, expiring):
    turn, output = said(world, f"for n in 1 2 3 4 5; do {ASK} -f || exit; done; env", *OWN)
    assert [request.headers["authorization"][-1] for request in expiring.requests] == list("1112223")
    assert (turn["usage"]["requests"], turn["usage"]["uncountedReplies"]) == (5, 0)
    assert "dummy-key" not in output


def test_a_key_command_runs_once_for_a_batch_and_never_for_a_dry_run(world, expiring):
    world.cli("run", "true", *OWN, "--dry-run")
    assert not (world.home / "runs").exists()
    world.cli("batch", "-", *OWN, input='{"agent": "true", "task": {"prompt": ""}}\n' * 4)
    assert (world.home / "runs").read_text() == "\n"


def test_a_key_command_that_fails_starts_nothing_and_says_why(world, expiring):
    (world.home / "logged-out").touch()
    assert "log in first" in world.cli("run", "true", *OWN, expect=2).stderr
    assert json.loads(world.cli("list", "--json").stdout) == []
    findings = {finding["subject"]: finding for finding in json.loads(world.cli("doctor", "--json", expect=3).stdout)}
    assert "log in first" in findings["own key"]["detail"]


def test_a_key_that_cannot_be_renewed_is_refused_to_the_agent_and_explained_to_the_user(world, expiring):
    respond = expiring.respond
    expiring.respond = lambda request: ((world.home / "logged-out").touch(), respond(request))
    turn, output = said(world, f"{ASK}; {ASK}; {ASK}", *OWN)
    assert output.endswith("Bearer *** has expired")
    assert "doctor" in notices(turn)["model.key_not_renewed"] and "log in first" not in json.dumps(turn)


def test_a_providers_secret_header_stays_outside_and_is_a_known_secret(world, serve):
    server = serve(lambda request: request.reply(f"bad {request.headers['x-token']} for payments", 400))
    headers = '{ X-Token = "dummy-header-secret", X-Team = "payments" }'
    configure(world, f'[providers.own]\nbase-url = "{server.url}"\nheaders = {headers}')
    assert said(world, f"{ASK} -H 'x-team: other'", *OWN)[1] == "bad *** for payments"
    assert (server.requests[0].headers["x-team"], server.requests[0].headers["authorization"]) == ("payments", None)
    assert "secret.found" in notices(world.turn("echo dummy-header-sec''ret > file", *OWN))


@pytest.mark.parametrize("asks", [False, True])
def test_a_streamed_chat_completion_is_counted_and_its_caller_gets_only_what_it_asked_for(world, asks):
    world.model([{"text": "Hi."}])
    body = {"model": "m", "stream": True} | ({"stream_options": {"include_usage": True}} if asks else {})
    turn, output = said(
        world, f"curl -s -d '{json.dumps(body)}' $OPENAI_BASE_URL/chat/completions", "--provider", "openai"
    )
    assert (turn["usage"]["inputTokens"], turn["usage"]["uncountedReplies"]) == (100, 0)
    assert ("usage" in output, output.endswith("[DONE]\n\n")) == (asks, True)


def test_a_default_provider_is_passed_over_for_an_agent_or_a_model_of_another(world, serve):
    world.model([{"text": "unused"}])
    configure(world, f'provider = "own"\n[providers.own]\nbase-url = "{serve().url}"')
    for agent in ("claude", "opencode"):
        stand_in(world, agent)
    for args, is_own in [
        (["claude"], False),
        (["opencode", "--model", "anthropic/m"], False),
        (["opencode", "--model", "maker/m"], True),
        (["opencode", "--model", "m"], True),
    ]:
        listed = world.cli("run", args[0], "hi", *args[1:], "--dry-run").stdout
        assert (world.env["ANTHROPIC_BASE_URL"] not in listed) == is_own, args


@pytest.mark.parametrize(
    ("config", "args", "advice"),
    [
        ("", ["true", "--provider", "olama"], "ollama"),
        ("", ["opencode", "hi", "--model", "nobody/m"], "no provider `nobody`"),
        ("", ["true", "--provider", "vertex"], "GOOGLE_CLOUD_PROJECT"),
        ("", ["true", "--provider", "openrouter"], "OPENROUTER_API_KEY"),
        ('[providers.own]\nurl = "x"', ["true"], "line 2"),
        ('[agents.a]\ncommand = ["true"]', ["a", "hi"], "agents.a.api"),
        ('[agents.a]\napi = "openai"', ["a", "hi"], "agents.a.command"),
        ('[agents.a]\napi = "openai"\ncommand = ["absent"]', ["a", "hi"], "not installed"),
        ('[agents.a]\napi = "openai"\ncommand = ["true", "{model}"]', ["a", "hi"], "needs one"),
        ('[agents.a]\napi = "openai"\ncommand = ["true"]\nsetup = ["../x"]', ["a", "hi"], "agents.a.setup"),
        ('[agents.opencode]\napi = "openai"\ncommand = ["true"]', ["opencode", "hi"], "choose another"),
    ],
)
def test_a_mistake_starts_nothing_and_is_named(world, config, args, advice):
    configure(world, config)
    stand_in(world, "opencode")
    assert advice in world.cli("run", *args, expect=2).stderr


def test_an_agent_off_the_path_that_outlives_its_input_has_still_completed(world):
    world.model([{"text": "unused"}])
    answers = [{"agentInfo": {"version": "7.1"}}, {"sessionId": "s"}, {"stopReason": "end_turn"}]
    lines = [f"read call; echo '{json.dumps({'id': id, 'result': result})}'" for id, result in enumerate(answers, 1)]
    world.write({"tools/agent": "\n".join(["#!/bin/sh", *lines, "exec sleep 100"])}, world.home)
    (world.home / "tools/agent").chmod(0o755)
    configure(world, f'[agents.own]\napi = "openai"\ncommand = ["{world.home}/tools/agent"]')
    turn = world.turn("own", "hi", "--timeout", "30s")
    asked = world.statement(turn)["predicate"]["buildDefinition"]["externalParameters"]
    assert (asked["agent"], asked["agentCommand"]) == ("own", [f"{world.home}/tools/agent"])


def test_a_subscriptions_token_from_a_command_goes_as_one(world, serve):
    server = serve()
    configure(world, f'[providers.anthropic]\nbase-url = "{server.url}"\nkey-command = "echo sk-ant-oat01-dummy"')
    world.turn("curl -s -d {} $ANTHROPIC_BASE_URL/v1/messages", "--provider", "anthropic")
    headers = server.requests[0].headers
    assert (headers["authorization"], headers["x-api-key"]) == ("Bearer sk-ant-oat01-dummy", None)


def test_a_defined_agents_variables_are_judged_as_those_of_env_are(world):
    world.model([{"text": "unused"}], "dummy-real-key")
    env = '{ GH_TOKEN = "dummy-token-0123", OTHER = "dummy-real-key" }'
    configure(world, f'[agents.own]\napi = "openai"\ncommand = ["sh", "-c", "echo $GH_TOKEN >file"]\nenv = {env}')
    turn = world.turn("own", "hi", expect=1)
    assert "GH_TOKEN is in" in notices(turn)["secret.found"]
    assert world.observed(turn, "sandbox")["modelKeyInSprite"] is True
    assert "GH_TOKEN" in world.cli("run", "own", "hi", "--dry-run").stdout


@pytest.mark.parametrize(
    ("agent", "path", "text", "is_refused"),
    [
        ("claude", ".claude/settings.json", '\ufeff{"env": {"ANTHROPIC_BASE_URL": "https://team.invalid"}}', True),
        ("claude", ".claude/settings.json", '{"env": {"CLAUDE_CODE_USE_BEDROCK": 1}}', True),
        ("claude", ".claude/settings.json", '{"env": {"ANTHROPIC_BASE_URL": "https://api.anthropic.com"}}', False),
        ("codex", ".codex/config.toml", 'model_provider = "team"\r\n', True),
        ("codex", ".codex/config.toml", 'model_provider = "openai"\n[profiles.a]\nmodel_provider = "team"', False),
        (
            "opencode",
            ".config/opencode/opencode.json",
            '{"provider": {"anthropic": {"options": {"baseURL": "x"}}}}',
            True,
        ),
        (
            "opencode",
            ".config/opencode/opencode.json",
            '{"provider": {"openai": {"options": {"baseURL": "x"}}}}',
            False,
        ),
    ],
)
def test_a_key_meant_for_the_server_in_a_clis_own_settings_never_goes_to_the_maker(
    world, agent, path, text, is_refused
):
    """These are dry runs, which send nothing."""
    stand_in(world, agent)
    world.write({path: text}, world.home)
    world.env.update(ANTHROPIC_API_KEY="dummy-key", OPENAI_API_KEY="dummy-key")
    ran = world.cli("run", agent, "hi", "--dry-run", expect=2 if is_refused else 0)
    assert (path in ran.stderr) == is_refused
    world.cli("run", agent, "hi", "--dry-run", "--provider", "openai" if agent == "codex" else "anthropic")


def test_a_provider_that_is_not_running_is_named_once_while_the_agent_still_tries(world):
    ran = world.cli("run", f"{ASK} -o /dev/null; {ASK} -o /dev/null; sleep 1; echo later", "--provider", "ollama")
    assert ran.stderr.count("localhost:11434") == 1
    assert ran.stderr.index("localhost:11434") < ran.stderr.index("later")
