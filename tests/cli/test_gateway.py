"""The model gateway and its budgets, driven by curl as the agent."""

import json
import secrets
import signal
import threading
import time
from contextlib import suppress
from pathlib import Path

import pytest
from support.agents import said

KEY = "dummy-real-key-0123456789"
URLS = {
    "anthropic": "$ANTHROPIC_BASE_URL/v1/messages",
    "openai": "$OPENAI_BASE_URL/responses",
    "google": "$GOOGLE_GEMINI_BASE_URL/v1beta/models/m1:generateContent",
}
CREDENTIALS = {
    "anthropic": {"x-api-key": KEY},
    "openai": {"authorization": f"Bearer {KEY}"},
    "google": {"x-goog-api-key": KEY},
}
POST = """curl -s -d '{"model": "m1"}'"""
ASK = f"{POST} {URLS['anthropic']}"
USAGE = {"usage": {"input_tokens": 100, "output_tokens": 20}}
ANTHROPIC = ["--provider", "anthropic"]
each_provider = pytest.mark.parametrize("provider", URLS)


@pytest.fixture
def upstream(world, serve):
    def start(respond=lambda request: request.reply(USAGE)):
        server = serve(respond)
        world.env.update(ANTHROPIC_BASE_URL=server.url, GOOGLE_GEMINI_BASE_URL=server.url)
        world.env.update(OPENAI_BASE_URL=f"{server.url}/v1")
        world.env.update(ANTHROPIC_API_KEY=KEY, OPENAI_API_KEY=KEY, GEMINI_API_KEY=KEY)
        return server

    return start


def processes_with(marker):
    found = []
    for path in Path("/proc").glob("[0-9]*/cmdline"):
        with suppress(OSError):
            found += [path] * (marker.encode() in path.read_bytes())
    return found


@each_provider
@pytest.mark.parametrize("stream", [False, True])
def test_a_command_reaches_the_model_and_its_usage_is_attested(world, provider, stream):
    world.model([{"text": "unused"}])
    url = URLS[provider].replace(":generate", ":streamGenerate" if stream else ":generate")
    ask = f"curl -s -d '{json.dumps({'model': 'm1', 'stream': stream})}' {url}"
    turn, output = said(world, f"{ask}; {ask}", "--provider", provider)
    assert "Mock title" in output
    expected = {"models": ["m1"], "requests": 2, "inputTokens": 200, "outputTokens": 40}
    assert world.observed(turn, "model-calls").items() >= expected.items()
    assert turn["usage"].items() >= expected.items()


@each_provider
def test_the_sandboxs_credentials_are_replaced(world, upstream, provider):
    server = upstream()
    names = ["authorization", "x-api-key", "x-goog-api-key", "api-key", "cookie", "openai-organization"]
    headers = " ".join(f"-H '{name}: own'" for name in names)
    said(world, f'{POST} {headers} "{URLS[provider]}?key=own"', "--provider", provider)
    [request] = server.requests
    assert {name: request.headers[name] for name in names if name in request.headers} == CREDENTIALS[provider]
    assert "own" not in request.path and request.body == b'{"model": "m1"}'


@pytest.mark.parametrize("variable", ["ANTHROPIC_AUTH_TOKEN", "CLAUDE_CODE_OAUTH_TOKEN"])
def test_a_token_goes_upstream_as_a_bearer(world, upstream, variable):
    server = upstream()
    world.env[variable] = world.env.pop("ANTHROPIC_API_KEY")
    assert KEY not in said(world, f"{ASK} -H 'x-api-key: own'; env", *ANTHROPIC)[1]
    [request] = server.requests
    assert (request.headers["authorization"], request.headers["x-api-key"]) == (f"Bearer {KEY}", None)


@each_provider
def test_only_inference_routes_are_forwarded(world, upstream, provider):
    server = upstream()
    paths = ["/v1/files", "/v1/messages/batches", "/v1/messages/../files", "/v1/responses/r1/cancel", "/v1beta/files"]
    paths += ["/v1beta/models/m1:batchGenerateContent", "/v1beta/models/..%2ffiles:generateContent", "/"]
    requests = [f"-d '{{}}' $origin{path}" for path in paths] + [f"-X {verb} $url" for verb in ("GET", "DELETE")]
    asks = "; ".join(f"curl -s --path-as-is -o /dev/null -w '%{{http_code}} ' {request}" for request in requests)
    output = said(world, f"url={URLS[provider]}; origin=${{url%%/v1*}}; {asks}", "--provider", provider)[1]
    assert (output.split(), server.requests) == (["404"] * len(requests), [])


def test_the_sandbox_cannot_steer_a_gateway_by_headers(world, upstream):
    server = upstream()
    headers = "-H 'x-portkey-config: own' -H 'Helicone_Target: own' -H 'x-new: http://own' -H 'x-session: 7'"
    said(world, f"{ASK} {headers}", *ANTHROPIC)
    [request] = server.requests
    assert "own" not in str(request.headers)
    assert (request.headers["x-session"], request.headers["content-type"]) == ("7", "application/json")


def test_a_base_urls_path_is_kept(world, upstream):
    server = upstream()
    said(world, ASK, *ANTHROPIC, env={"ANTHROPIC_BASE_URL": f"{server.url}/team/anthropic/"})
    assert [request.path for request in server.requests] == ["/team/anthropic/v1/messages"]


def test_a_command_has_no_model_unless_it_is_given_one_and_neither_has_its_check(world, upstream):
    server = upstream()
    assert "no model gateway" in said(world, f'{POST} "$http_proxy/v1/messages"')[1]
    check = f'{POST} -f "$http_proxy/v1/messages"'
    assert world.turn("true", *ANTHROPIC, "--check", check, expect=1)["check"]["exitCode"] != 0
    assert server.requests == []


@each_provider
def test_the_real_key_is_not_in_the_sandbox_or_the_store(each_user, serve, provider):
    url = serve(lambda request: request.reply(USAGE)).url
    each_user.env.update(ANTHROPIC_BASE_URL=url, OPENAI_BASE_URL=url, GOOGLE_GEMINI_BASE_URL=url)
    each_user.env.update(ANTHROPIC_API_KEY=KEY, OPENAI_API_KEY=KEY, GEMINI_API_KEY=KEY)
    command = f"{POST} -i {URLS[provider]}; env; cat /proc/[0-9]*/environ /proc/[0-9]*/cmdline; grep -r . /tmp ~; true"
    output = said(each_user, command, "--provider", provider, "--keep-transcript")[1]
    assert "input_tokens" in output and KEY not in output
    each_user.call(["grep", "-rlaF", KEY, each_user.store], expect=1)


@pytest.mark.parametrize("status", [401, 429, 500])
def test_an_error_is_relayed_with_the_key_masked(world, upstream, status):
    upstream(lambda request: request.reply(f"bad key {KEY}!", status, {"x-echo": KEY, "retry-after": 3}))
    output = said(world, f"{ASK} -i", *ANTHROPIC)[1]
    assert f" {status} " in output and "retry-after: 3" in output and "bad key ***!" in output
    assert KEY not in output


def test_a_redirect_does_not_carry_the_key_elsewhere(world, upstream, serve):
    elsewhere = serve()
    upstream(lambda request: request.reply("", 307, {"location": elsewhere.url}))
    assert " 307 " in said(world, f"{ASK} -i", *ANTHROPIC)[1]
    assert elsewhere.requests == []


def test_a_model_that_hangs_up_is_a_502_that_says_so(world, upstream):
    upstream(lambda request: None)
    output = said(world, f"{ASK} -i", *ANTHROPIC)[1]
    assert " 502 " in output and "cannot be reached" in output


def test_a_reply_is_streamed_without_buffering(world, upstream):
    acknowledged = threading.Event()

    def respond(request):
        if len(server.requests) > 1:
            acknowledged.set()
            return request.reply(USAGE)
        request.wfile.write(b"HTTP/1.0 200 OK\r\ncontent-type: text/event-stream\r\n\r\nfirst\n")
        request.wfile.write(b"streamed\n" if acknowledged.wait(30) else b"buffered\n")

    server = upstream(respond)
    assert said(world, f"{ASK} -N | {{ read first; {ASK} -o /dev/null; cat; }}", *ANTHROPIC)[1] == "streamed\n"


@pytest.mark.parametrize(
    "limit, reason, requests",
    [
        (["--max-requests", "3"], "request-budget", 3),
        (["--max-tokens", "240"], "token-budget", 2),
        (["--max-tokens", "241"], "token-budget", 3),
    ],
)
@pytest.mark.parametrize("loops", [1, 12])
def test_a_looping_agent_stops_at_its_budget(world, upstream, limit, reason, requests, loops):
    server, marker = upstream(), secrets.token_hex(8)
    loop = f"for n in $(seq 200); do {ASK} -A {marker}; done"
    command = f"echo partial > work.txt; setsid sh -c 'sleep 100; : {marker}' & for n in $(seq {loops}); do {loop} & done; wait"
    turn = world.turn(command, *ANTHROPIC, *limit, expect=124)
    assert (turn["turn"]["status"], len(server.requests)) == ("interrupted", requests)
    assert world.observed(turn, "interruption") == {"reason": reason}
    assert world.observed(turn, "model-calls")["requests"] == requests
    assert "+partial" in turn["artifacts"]["diff"]
    assert processes_with(marker) == []


def test_an_agent_that_exits_on_a_refused_request_is_still_interrupted(world, upstream):
    upstream()
    ran = world.cli("run", f"{ASK}; {ASK}; true", *ANTHROPIC, "--max-requests", "1", expect=124)
    assert "interrupted" in ran.stderr and "request" in ran.stderr


def test_using_a_budget_exactly_is_no_interruption(world, upstream):
    upstream()
    turn = world.turn(f"{ASK}; {ASK}", *ANTHROPIC, "--max-requests", "2", "--max-tokens", "240")
    assert turn["turn"]["status"] == "completed"


def test_replies_without_a_count_still_use_up_the_token_budget(world, upstream):
    server = upstream(lambda request: request.reply("x" * 4000))
    turn = world.turn(f"for n in $(seq 20); do {ASK}; done", *ANTHROPIC, "--max-tokens", "1500", expect=124)
    assert world.observed(turn, "model-calls")["uncountedReplies"] == len(server.requests) == 2


def test_a_stream_cut_before_its_last_count_still_uses_up_the_token_budget(world, upstream):
    events = [{"type": "message_start", "message": {"usage": {"input_tokens": 1, "output_tokens": 1}}}]
    events += [{"type": "content_block_delta", "delta": {"text": "x" * 4000}}]
    stream = "".join(f"data: {json.dumps(event)}\n\n" for event in events)
    server = upstream(lambda request: request.reply(stream, headers={"Content-Type": "text/event-stream"}))
    turn = world.turn(f"for n in $(seq 20); do {ASK}; done", *ANTHROPIC, "--max-tokens", "1500", expect=124)
    assert world.observed(turn, "model-calls")["uncountedReplies"] == len(server.requests) == 2


@pytest.mark.parametrize("timeout, code, reason", [("3s", 124, "deadline"), ("60s", 130, "cancelled")])
def test_an_agent_that_waits_on_the_model_can_be_stopped(world, upstream, timeout, code, reason):
    server, marker = upstream(lambda request: request.rfile.read(1)), secrets.token_hex(8)
    command = f"echo partial > work.txt; {ASK} -A {marker}"
    process = world.start("run", "--json", command, *ANTHROPIC, "--timeout", timeout)
    while not server.requests and process.poll() is None:
        time.sleep(0.02)
    if reason == "cancelled":
        process.send_signal(signal.SIGINT)
    turn = json.loads(process.communicate(timeout=60)[0])
    assert (process.returncode, world.observed(turn, "interruption")) == (code, {"reason": reason})
    assert "+partial" in turn["artifacts"]["diff"]
    assert processes_with(marker) == []


@pytest.mark.parametrize("limit", ["--max-requests", "--max-tokens"])
def test_fly_refuses_a_budget_that_it_cannot_enforce(world, upstream, limit):
    upstream()
    world.emulator()
    assert (
        limit
        in world.cli("run", "true", *ANTHROPIC, "--backend", "fly", "--key-in-sprite", limit, "5", expect=2).stderr
    )


def test_a_key_that_the_user_passes_in_is_attested_as_inside(world):
    world.model([{"text": "hi"}])
    turn = world.turn("true", "--provider", "anthropic", "--env", "ANTHROPIC_API_KEY")
    assert world.observed(turn, "sandbox")["modelKeyInSprite"] is True
