"""The model's provider is no way out of the sandbox. The rules themselves are tested beside their code."""

import json
import shlex

import pytest
from support.agents import notices, said

ELSEWHERE = "https://elsewhere.example/x"
ROUTES = {
    "anthropic": "$ANTHROPIC_BASE_URL/v1/messages",
    "openai": "$OPENAI_BASE_URL/responses",
    "google": "$GOOGLE_GEMINI_BASE_URL/v1beta/models/m:generateContent",
}
IMAGE = {"type": "image", "source": {"type": "url", "url": ELSEWHERE}}
REACHING = [
    ("anthropic", {"mcp_servers": [{"type": "url", "url": ELSEWHERE}]}, "mcp_servers"),
    ("anthropic", {"messages": [{"role": "user", "content": [IMAGE]}]}, "source"),
    ("openai", {"tools": [{"type": "mcp", "server_url": ELSEWHERE}]}, "mcp"),
    ("google", {"tools": [{"elsewhereContext": {}}]}, "elsewhereContext"),
]


@pytest.fixture
def provider(world, serve):
    server = serve(lambda request: request.reply({}))
    world.env.update(ANTHROPIC_BASE_URL=server.url, OPENAI_BASE_URL=server.url, GOOGLE_GEMINI_BASE_URL=server.url)
    world.env.update(dict.fromkeys(["ANTHROPIC_API_KEY", "OPENAI_API_KEY", "GEMINI_API_KEY"], "dummy-real-key"))
    return server


def post(world, name, body, *flags):
    return said(world, f'curl -s -d {shlex.quote(body)} "{ROUTES[name]}"', "--provider", name, *flags)


@pytest.mark.parametrize(("name", "request_body", "removed"), REACHING)
def test_what_would_reach_elsewhere_is_taken_out_and_attested(world, provider, name, request_body, removed):
    turn, _ = post(world, name, json.dumps({"model": "m"} | request_body))
    [request] = provider.requests
    assert b"elsewhere" not in request.body and json.loads(request.body)["model"] == "m"
    assert world.observed(turn, "model-calls").items() >= {"providerTools": "closed", "removed": [removed]}.items()
    assert "--allow-provider-tools" in notices(turn)["model.provider_tools_removed"]


@pytest.mark.parametrize(("name", "request_body", "_removed"), REACHING)
def test_the_flag_lets_it_through_and_is_attested(world, provider, name, request_body, _removed):
    turn, _ = post(world, name, json.dumps(request_body), "--allow-provider-tools")
    assert [json.loads(request.body) for request in provider.requests] == [request_body]
    assert world.observed(turn, "model-calls")["providerTools"] == "open"
    assert world.statement(turn)["predicate"]["buildDefinition"]["externalParameters"]["limits"]["allowProviderTools"]


def test_an_ordinary_request_arrives_byte_for_byte(world, provider):
    body = (
        f'{{ "system": "{ELSEWHERE}", "temperature": 1.50, "tools": [{{"name": "web_fetch", "input_schema": {{}}}}] }}'
    )
    turn, _ = post(world, "anthropic", body)
    assert ([request.body.decode() for request in provider.requests], turn["notices"]) == ([body], [])


@pytest.mark.parametrize(
    ("body", "why"),
    [('{"tools": [{"type": "web_search"}], "tools": []}', "twice"), ('{"model": "a-search-preview"}', "searches")],
)
def test_a_request_that_cannot_be_made_safe_is_refused(world, provider, body, why):
    assert why in post(world, "openai", body)[1]
    assert provider.requests == []
