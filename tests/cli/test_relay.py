"""The gateway on Fly, against the emulator: the key stays on the host, and budgets hold."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlencode

import pytest
from support.agents import notices, said
from support.fly import Api, Relay, wait_until

KEY = "dummy-real-key-0123456789"
ON_FLY = ("--backend", "fly", "--provider", "anthropic")
ASK = """curl -sf -m 60 -d '{"model": "m"}' $ANTHROPIC_BASE_URL/v1/messages"""
USAGE = {"usage": {"input_tokens": 100, "output_tokens": 20}}


@pytest.fixture
def model(world, serve):
    server = serve(lambda request: request.reply(USAGE))
    world.env.update(ANTHROPIC_BASE_URL=server.url, ANTHROPIC_API_KEY=KEY)
    return server


@pytest.mark.parametrize("how", [None, "f2", "f11", "f12", "lossy"])
def test_the_model_is_called_with_a_key_that_never_goes_to_the_service(world, model, how):
    wire = Relay(world.emulator(*(["--misbehave", how] if how else [])))
    world.env["SPRITES_BASE_URL"] = wire.url
    turn, output = said(world, f"for n in $(seq 12); do {ASK} >/dev/null & done; wait; env", *ON_FLY)
    wire.close()
    assert [request.headers["x-api-key"] for request in model.requests] == [KEY] * 12
    assert (turn["usage"]["inputTokens"], turn["notices"]) == (1200, [])
    assert world.observed(turn, "sandbox")["modelKeyInSprite"] is False
    assert KEY not in output and KEY.encode() not in b"".join(wire.sent)


def test_large_requests_and_replies_arrive_whole(world, model):
    world.emulator()
    model.respond = lambda request: request.reply(request.body)
    world.write({"big.json": json.dumps({"system": "".join(map(str, range(1_000_000)))})})
    world.turn("curl -sf --data-binary @big.json $ANTHROPIC_BASE_URL/v1/messages | cmp - big.json", *ON_FLY)


@pytest.mark.parametrize(("limit", "name"), [("--max-requests=2", "request"), ("--max-tokens=240", "token")])
def test_a_budget_holds_and_is_attested(world, model, limit, name):
    world.emulator()
    turn = world.turn(f"for n in 1 2 3 4; do {ASK}; done; sleep 30", *ON_FLY, limit, expect=124)
    assert (turn["stopped"], len(model.requests)) == (f"{name}-budget", 2)
    assert f"{name}s" in world.observed(turn, "sandbox")["enforcedLimits"]


def test_a_dropped_connection_is_an_error_to_retry_and_a_killed_relay_is_started_again(world, model):
    api = Api(world.emulator())
    wire = Relay(world.env["SPRITES_BASE_URL"])
    world.env["SPRITES_BASE_URL"] = wire.url
    was_cut = threading.Event()
    model.respond = lambda request: was_cut.wait(60) and request.reply(USAGE)
    wait = "until [ -e /work/go ]; do sleep 0.1; done"
    agent = f"! {ASK} && {ASK} && touch /work/asked && {wait} && {ASK} --retry 30 --retry-delay 1 --retry-all-errors"
    process = world.start("run", "--json", agent, *ON_FLY)
    wait_until(lambda: model.requests)
    wire.cut()
    was_cut.set()
    [sprite] = api.names()
    wait_until(lambda: api.read(sprite, "/work/asked") is not None)
    sessions = json.loads(api.ok("GET", f"/{sprite}/exec"))["sessions"]
    [relay] = [session["id"] for session in sessions if "python3" in session["command"]]
    api.ok("POST", f"/{sprite}/exec/{relay}/kill?signal=SIGKILL")
    api.ok("PUT", f"/{sprite}/fs/write?workingDir=/&path=/work/go", "")
    stdout, stderr = process.communicate(timeout=120)
    wire.close()
    assert process.returncode == 0, stderr
    assert json.loads(stdout)["usage"]["requests"] == 3


def test_neither_the_check_nor_a_later_command_reaches_the_model(world, model):
    api = Api(world.emulator())
    world.cli("sprite", "create", "box", "--backend", "fly")
    ask = "curl -s -d {} $(cat url)/v1/messages"
    world.turn(f"echo $ANTHROPIC_BASE_URL >url; {ask}", *ON_FLY, "--sprite", "box", "--check", f"! {ask}")
    world.cli("sprite", "exec", "box", "--backend", "fly", "--", "sh", "-c", f"! {ask}")
    assert len(model.requests) == 1
    wait_until(lambda: json.loads(api.ok("GET", "/box/exec"))["sessions"] == [], 10)


def test_a_sprite_with_no_python_is_refused_with_the_way_round(world, model):
    world.write({"python3": "#!/bin/sh\necho not installed >&2; exit 127\n"}, world.root / "bin")
    (world.root / "bin/python3").chmod(0o755)
    world.env["PATH"] = f"{world.root}/bin:{world.env['PATH']}"
    api = Api(world.emulator())
    assert "--key-in-sprite" in world.cli("run", ASK, *ON_FLY, expect=3).stderr
    assert (api.names(), model.requests) == ([], [])
    assert "--key-in-sprite" in world.cli("doctor", "--backend", "fly", expect=3).stdout
    assert "model.key_in_sprite" in notices(world.turn(ASK, *ON_FLY, "--key-in-sprite"))


def test_each_of_the_emulators_sprites_has_one_loopback_of_its_own(each_user):
    api = Api(each_user.emulator())
    for sprite in "one", "other":
        api.ok("POST", "", {"name": sprite})

    def exit_code(sprite, *argv):
        return api.ok("POST", f"/{sprite}/exec?{urlencode([('cmd', word) for word in argv])}")[-1]

    server = ("timeout", "100", "python3", "-m", "http.server", "--bind", "127.0.0.1", "8000")
    fetch = ("curl", "-sf", "--noproxy", "*", "http://127.0.0.1:8000/")
    with ThreadPoolExecutor() as pool:
        pool.submit(exit_code, "one", *server)
        wait_until(lambda: exit_code("one", *fetch) == 0)
        refusals = exit_code("other", *fetch), each_user.call(fetch, expect=None).returncode
        api.ok("DELETE", "/one")
    assert refusals == (7, 7)
