"""`--backend fly`, against the emulator."""

import hashlib
import json
import os
import random
import signal
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from support.fly import Api, Relay, sleepers, wait_until
from support.partial_sprites import partial_sprites
from support.world import SPRITES_TOKEN

FLY = ("--backend", "fly")
MISBEHAVIOURS = [*(f"f{number}" for number in range(1, 13)), "lossy", "idle"]
KEY = "dummy-real-key-0123456789"
DENY_ALL = {"domain": "*", "action": "deny"}
OWN_POLICY = [{"domain": "own.invalid", "action": "allow"}, {"include": "defaults"}]


@pytest.fixture
def api(world):
    return Api(world.emulator())


@pytest.fixture
def relay(world, api):
    relay = Relay(world.env["SPRITES_BASE_URL"])
    world.env["SPRITES_BASE_URL"] = relay.url
    yield relay
    relay.close()


@pytest.fixture
def box(world, api, request):
    """A named sprite with the project. A store knows a sprite by its server's URL, so the relay comes first."""
    if "relay" in request.fixturenames:
        request.getfixturevalue("relay")
    world.cli("sprite", *FLY, "create", "box")
    return (*FLY, "--sprite", "box")


@pytest.fixture
def forever():
    return random.randrange(10**8, 10**9)


def inside(world, script, sprite="box", **options):
    return world.cli("sprite", *FLY, "exec", sprite, "--", "sh", "-c", script, **options)


def finish(process, expect=0):
    stdout, stderr = process.communicate(timeout=120)
    assert process.returncode == expect, stderr.decode()
    return json.loads(stdout)


def attested(world, turn):
    """All that must not depend on the backend."""
    patch = world.cli("diff", turn["id"], text=False).stdout
    return patch, turn["attestationRef"], turn["provenance"], turn["changes"], turn["artifacts"]


ODD_NAMES = ["a b", "-n", "é日本", "new\nline", "tab\t", "quo\"te'", "back\\slash", "*?[x]", "$(x)", "n" * 200]
ODD_NAMES += [os.fsdecode(b"latin-\xe9"), "deep/" * 30 + "file", "a+b%20&c=#"]


@pytest.mark.parametrize(
    ("agent", "changed"),
    [
        pytest.param("true", 0, id="nothing"),
        pytest.param("find odd -type f -exec sh -c 'echo more >>\"$1\"' sh {} ';'", len(ODD_NAMES), id="odd names"),
        pytest.param("mv odd moved", 2 * len(ODD_NAMES), id="odd names moved"),
        pytest.param(
            "ln -sfn /etc/passwd link; ln -s absent dangling; ln -s odd folder; ln run.sh hard", 4, id="links"
        ),
        pytest.param(r"printf '\0\1\377' >>data.bin; printf 'caf\351\r\n' >latin; : >empty", 3, id="binary"),
        pytest.param("chmod -x run.sh; chmod 700 README.md; chmod 600 data.bin", 2, id="modes"),
        pytest.param("rm link README.md; echo x >link; mkdir README.md; echo x >README.md/x", 3, id="kinds"),
        pytest.param("cp -p README.md /tmp/t; echo HELLO >README.md; touch -r /tmp/t README.md", 1, id="same stat"),
        pytest.param("mkfifo pipe; mkdir hollow; echo x >x.log; echo x >>tracked.log; echo x >kept", 2, id="left out"),
        pytest.param("echo '*.tmp' >.gitignore; echo x | tee x.log x.tmp >kept", 3, id="ignore rules changed"),
        pytest.param("git mv run.sh go.sh && git -c user.name=a -c user.email=a@b commit -qm x", 2, id="git"),
        pytest.param("cat; seq 200000; seq 9 >&2; cat data.bin | tee /work/output", 0, id="streams"),
    ],
)
def test_patch_and_transcript_digest_are_those_of_local(world, api, agent, changed):
    world.write({f"odd/{name}": "one\n" for name in ODD_NAMES})
    world.commit({"run.sh": "true\n", "data.bin": bytes(range(256)), "tracked.log": "one\n"})
    (world.project / "run.sh").chmod(0o755)
    (world.project / "link").symlink_to("README.md")
    world.commit({".gitignore": "*.log\n"})
    local, fly = world.turn(agent, "prompt"), world.turn(agent, "prompt", *FLY)
    assert attested(world, fly) == attested(world, local)
    assert len(fly["changes"]["files"]) == changed
    assert api.names() == []


def test_nothing_of_the_hosts_path_goes_to_fly(world, api):
    world.write({"python3": "#!/bin/sh\n"}, world.home / "private-tools")
    (world.home / "private-tools/python3").chmod(0o755)
    world.env["PATH"] = f"{world.home}/private-tools:{world.env['PATH']}"
    turn = world.turn("python3", "import os; open('seen', 'w').write(str(os.environ))", *FLY)
    patch = world.cli("diff", turn["id"]).stdout
    assert "'PATH'" in patch
    assert "private-tools" not in patch


def test_unchanged_and_ignored_files_are_not_downloaded(world, relay):
    world.commit({".gitignore": "build/\n*.log\n", "big": random.randbytes(2 << 20)})
    turn = world.turn("mkdir build; head -c 2M /dev/urandom | tee build/out >x.log; echo x >kept", *FLY)
    assert len(turn["changes"]["files"]) == 1
    assert sum(map(len, relay.received)) < 1 << 20


@pytest.mark.parametrize("how", MISBEHAVIOURS)
def test_project_turn_and_check_are_exact_when_the_service_misbehaves(world, how):
    world.emulator("--misbehave", how)
    agent = "echo ran >>README.md; seq 200000; echo oops >&2; cat >/work/output"
    args = (agent, "prompt", "--check", "seq 9; grep -q ran README.md && exit 3", "--component", "c" * 60)
    local, fly = world.turn(*args, expect=1), world.turn(*args, *FLY, expect=1)
    assert (fly["turn"]["status"], fly["check"]["exitCode"]) == ("completed", 3)
    assert attested(world, fly) == attested(world, local)
    assert world.observed(fly, "check") == world.observed(local, "check")
    assert json.loads(world.cli("gc", *FLY, "--older-than", "0s", "--json").stdout)["sprites"] == []


@pytest.mark.parametrize("how", [None, "f2", "f4", "f5", "f7", "f11", "f12"])
def test_rollback_has_restored_the_sprite_when_it_returns(world, how):
    world.emulator(*(["--misbehave", how] if how else []))
    world.cli("sprite", *FLY, "create", "box")
    world.turn("echo first >>README.md", *FLY, "--sprite", "box")
    second = world.turn("echo second >>README.md; touch new /work/stray", *FLY, "--sprite", "box")
    world.cli("rollback", second["id"])
    seen = inside(world, "cat README.md; ls; test ! -e /work/stray")
    assert seen.stdout == "hello\nfirst\nREADME.md\n"


def test_rollback_goes_by_a_saved_result_or_a_comment(world, api, box):
    first = world.turn("echo 1 >/work/n", *box)
    world.turn("echo 2 >/work/n", *box, "--checkpoint-comment", "mine")
    world.turn("echo 3 >/work/n", *box)
    world.cli("rollback", *box, "--checkpoint-comment", "mine")
    assert api.read("box", "/work/n") == b"1\n"
    assert "checkpoint" in world.cli("rollback", *box, "--checkpoint-comment", "absent", expect=None).stderr
    assert api.read("box", "/work/n") == b"1\n"
    world.cli("rollback", *FLY, "--result", "-", input=json.dumps(first))
    assert api.read("box", "/work/n") is None


def test_rollback_of_a_named_sprite_that_is_gone_fails(world, api, box):
    turn = world.turn("true", *box)
    api.ok("DELETE", "/box")
    refused = world.cli("rollback", turn["id"], expect=None)
    assert refused.returncode != 0 and "box" in refused.stderr


def test_sprite_commands(world, api, box):
    assert "box" in world.cli("sprite", *FLY, "list").stdout
    assert "box" not in world.cli("sprite", "list").stdout
    ran = inside(world, "cat README.md; echo oops >&2; echo kept >/work/note; exit 42", expect=42)
    assert (ran.stdout, ran.stderr) == ("hello\n", "oops\n")
    assert "box" in world.cli("sprite", *FLY, "create", "box", expect=2).stderr
    assert api.read("box", "/work/note") == b"kept\n"
    world.cli("sprite", *FLY, "destroy", "box")
    assert api.names() == []
    assert "box" in world.cli("run", "true", *box, expect=2).stderr


def test_failed_turn_keeps_its_sprite_and_gc_destroys_only_that(world, api, box):
    strangers = ["run-agent-default-0123456789ab", "theirs"]
    for name in strangers:
        api.ok("POST", "", {"name": name})
    world.turn("true", *FLY, "--sprite", "theirs")
    failed = world.turn("echo x >/work/clue; exit 200", *FLY, expect=1)
    assert (failed["turn"]["exitCode"], api.read(failed["spriteId"], "/work/clue")) == (200, b"x\n")
    for args in FLY, ("--older-than", "0s"):
        assert json.loads(world.cli("gc", "--json", *args).stdout)["sprites"] == []
    assert json.loads(world.cli("gc", *FLY, "--older-than", "0s", "--json").stdout)["sprites"] == [failed["spriteId"]]
    assert api.names() == ["box", *strangers]


def test_list_goes_past_one_page_and_ends(world):
    api = Api(world.emulator("--misbehave", "f9"))
    names = [f"sprite-{number:03}" for number in range(55)]
    for name in names:
        api.ok("POST", "", {"name": name})
    assert set(names) <= set(world.cli("sprite", *FLY, "list").stdout.split())


@pytest.mark.parametrize(("token", "health", "code"), [(SPRITES_TOKEN, "ok", 0), ("wrong-token", "broken", 3)])
def test_doctor_probes_the_service_and_leaves_nothing(world, api, token, health, code):
    ran = world.cli("doctor", *FLY, "--json", env={"SPRITES_API_TOKEN": token}, expect=code)
    assert {finding["subject"]: finding["health"] for finding in json.loads(ran.stdout)}["fly backend"] == health
    assert token not in ran.stdout + ran.stderr
    assert api.names() == []


def test_missing_or_wrong_token_is_named_and_the_sprites_clis_variables_work(world, api):
    assert "SPRITES_API_TOKEN" in world.cli("run", "true", *FLY, env={"SPRITES_API_TOKEN": "wrong"}, expect=3).stderr
    del world.env["SPRITES_API_TOKEN"]
    assert "SPRITES_API_TOKEN" in world.cli("run", "true", *FLY, expect=2).stderr
    world.env["SPRITES_API_URL"] = world.env.pop("SPRITES_BASE_URL")
    world.turn("true", *FLY, env={"SPRITE_TOKEN": SPRITES_TOKEN})


@pytest.mark.parametrize(
    "limit",
    [
        "--max-processes=99",
        "--tmp-size=1G",
        "--memory=1G",
        "--allow-host=example.invalid:8080",
    ],
)
def test_limit_that_fly_cannot_enforce_is_refused_before_any_request(world, relay, limit):
    assert limit.split("=")[0] in world.cli("run", "true", *FLY, limit, expect=2).stderr
    assert relay.requests() == []


def test_options_that_fly_cannot_honour_give_notices(world, api):
    world.commit({".gitignore": "node_modules\n", "node_modules/x/index.js": ""})
    request = {"agent": "test ! -e node_modules", "task": {"prompt": "p"}, "workspace": {"image": "ubuntu:24.04"}}
    args = ("--input", "-", "--dir", ".", "--read-root", "/usr/share")
    ran = world.cli("run", "--json", *FLY, *args, input=json.dumps(request))
    codes = {notice["code"] for notice in json.loads(ran.stdout)["notices"]}
    assert codes >= {f"backend.{what}_unsupported" for what in ("image", "lend", "read_root")}


@pytest.fixture
def other_host():
    """A server on a loopback address that is not the model's."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            server.visits += 1
            self.send_response(204)
            self.end_headers()

    with ThreadingHTTPServer(("127.0.0.2", 0), Handler) as server:
        server.visits = 0
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


def test_egress_is_denied_but_for_the_models_host_and_those_allowed(world, api, other_host):
    calls = world.model([{"text": "Done."}])
    curl = "curl -sf -m 20 --noproxy '' -o /dev/null"
    message = json.dumps({"model": "m", "messages": [], "max_tokens": 1})
    agent = f"{curl} http://127.0.0.2:{other_host.server_port}; {curl} -d '{message}' $ANTHROPIC_BASE_URL/v1/messages"
    args = (f"{agent}; exit 1", *FLY, "--provider", "anthropic", "--key-in-sprite")
    turn = world.turn(*args, expect=1)
    assert api.policy(turn["spriteId"]) == [{"domain": "127.0.0.1", "action": "allow"}, DENY_ALL]
    assert (len(calls()), other_host.visits) == (1, 0)
    world.turn(*args, "--allow-host", "127.0.0.2", expect=1)
    assert (len(calls()), other_host.visits) == (2, 1)


@pytest.mark.parametrize("flags", [[], ["--provider", "anthropic"]], ids=["no model", "a model by the relay"])
def test_turn_with_no_hosts_gets_a_denial_and_not_an_empty_policy(world, api, flags):
    world.model([{"text": "unused"}])
    assert api.policy(world.turn("false", *FLY, *flags, expect=1)["spriteId"]) == [DENY_ALL]


@pytest.mark.parametrize("args", [["doctor"], ["run", "true"], ["run", "true", "--no-dir"]], ids=" ".join)
def test_a_server_with_only_chants_part_of_the_api_is_named_as_that(world, serve, args):
    world.env.update(SPRITES_BASE_URL=serve(partial_sprites()).url, SPRITES_API_TOKEN=SPRITES_TOKEN)
    ran = world.cli(*args, *FLY, expect=3)
    assert "run-agent emulate" in ran.stdout + ran.stderr


@pytest.mark.parametrize("own", [OWN_POLICY, []], ids=["rules", "none"])
@pytest.mark.parametrize("end", ["exit", "ctrl-c", "kill then gc", "kill then a turn"])
def test_reused_sprite_gets_its_own_policy_back(world, api, box, own, end):
    api.ok("POST", "/box/policy/network", {"rules": own})
    process = world.start("run", "--json", "echo up >/work/up; until [ -e /work/go ]; do sleep 0.1; done", *box)
    wait_until(lambda: api.read("box", "/work/up"))
    assert api.policy("box") == [DENY_ALL]
    if end == "ctrl-c":
        process.send_signal(signal.SIGINT)
        finish(process, 130)
    elif end != "exit":
        process.kill()
        process.wait()
    api.ok("PUT", "/box/fs/write?workingDir=/&path=/work/go", "")
    if end == "exit":
        finish(process)
    elif end == "kill then gc":
        world.cli("gc", *FLY)
    elif end == "kill then a turn":
        world.turn("true", *box)
    assert api.policy("box") == own


def test_gc_does_not_open_the_network_to_an_agent_that_outlived_its_runner(world, api, box, forever):
    process = world.start("run", f"sleep {forever}", *box)
    wait_until(lambda: sleepers(forever))
    process.kill()
    process.wait()
    world.cli("gc", *FLY)
    assert api.policy("box") == []
    wait_until(lambda: not sleepers(forever), 10)


def test_gc_destroys_the_fresh_sprite_of_a_killed_runner_but_not_of_a_live_one(world, api, forever):
    process = world.start("run", f"sleep {forever}", *FLY)
    wait_until(lambda: sleepers(forever))
    world.cli("gc", *FLY, "--older-than", "0s")
    assert len(api.names()) == 1
    process.kill()
    process.wait()
    world.cli("gc", *FLY)
    assert api.names() == []
    wait_until(lambda: not sleepers(forever))


def test_secrets_reach_the_agent_but_no_url_checkpoint_or_leftover_file(world, api, relay, box):
    world.model([{"text": "Done."}], key=KEY)
    world.env["PASSWORD"] = password = "dummy-password-9876543210"
    agent = 'printf %s "$ANTHROPIC_API_KEY$PASSWORD" | sha256sum >/work/output; echo "$PASSWORD"'
    args = (agent, "a private prompt", *box, "--provider", "anthropic", "--key-in-sprite", "--env", "PASSWORD")
    args += ("--check", "true")
    turns = [world.turn(*args), world.turn(*args)]
    assert api.read("box", "/work/output").startswith(hashlib.sha256((KEY + password).encode()).hexdigest().encode())
    urls = "\n".join(relay.requests())
    assert "/exec?" in urls
    assert [secret for secret in (KEY, password, SPRITES_TOKEN, "private prompt") if secret in urls] == []
    statement = json.dumps(world.statement(turns[0]))
    assert '"modelKeyInSprite": true' in statement and KEY not in statement

    search = "grep -rlsE 'dummy-(real-key|password)-[0-9]' /work /tmp ~; true"
    assert inside(world, search).stdout == ""
    checkpoints = [saved["id"] for saved in json.loads(api.ok("GET", "/box/checkpoints"))[1:]]
    assert {turn["checkpointId"] for turn in turns} <= set(checkpoints)
    for checkpoint in checkpoints:
        assert b'"complete"' in api.ok("POST", f"/box/checkpoints/{checkpoint}/restore")
        assert inside(world, search).stdout == "", checkpoint


@pytest.mark.parametrize(("stop", "code"), [("deadline", 124), ("ctrl-c", 130)])
def test_stopped_turn_kills_the_remote_processes_and_attests_the_partial_work(world, api, box, forever, stop, code):
    agent = f"echo half >>README.md; trap '' INT TERM; setsid sleep {forever} & sleep {forever}"
    process = world.start("run", "--json", agent, *box, *(["--timeout", "5s"] if stop == "deadline" else []))
    wait_until(lambda: sleepers(forever) == 2)
    if stop == "ctrl-c":
        process.send_signal(signal.SIGINT)
    turn = finish(process, code)
    assert (turn["turn"]["status"], turn["turn"]["exitCode"]) == ("interrupted", None)
    assert "+half" in turn["artifacts"]["diff"]
    assert sleepers(forever) == 0


def test_second_turn_on_a_held_sprite_is_refused(world, api, box, forever):
    world.start("run", f"sleep {forever}", *box)
    wait_until(lambda: sleepers(forever))
    refused = world.cli("run", "touch /work/second", *box, expect=None)
    assert refused.returncode != 0 and "box" in refused.stderr
    assert (api.read("box", "/work/second"), api.policy("box"), sleepers(forever)) == (None, [DENY_ALL], 1)


def test_connections_cut_in_mid_turn_do_not_run_the_agent_twice(world, api, relay, box):
    agent = "echo ran | tee -a README.md /work/runs; until [ -e /work/go ]; do sleep 0.1; done; echo end; exit 7"
    process = world.start("run", "--json", agent, *box)
    wait_until(lambda: api.read("box", "/work/runs"))
    for _ in range(3):
        before = sum("/exec?" in request for request in relay.requests())
        relay.cut()
        wait_until(lambda before=before: sum("/exec?" in request for request in relay.requests()) > before)
    api.ok("PUT", "/box/fs/write?workingDir=/&path=/work/go", "")
    relay.cut()
    turn = finish(process, 1)
    assert (turn["turn"]["exitCode"], api.read("box", "/work/runs")) == (7, b"ran\n")
    world.cli("export", "receipt", turn["id"])
    assert hashlib.sha256(b"ran\nend\n").hexdigest() in (world.project / "receipt/transcript.json").read_text()


def test_turn_is_exact_when_the_first_reply_to_every_request_is_lost(world, api, relay):
    seen = set()
    relay.drops_reply = lambda request: request not in seen and not seen.add(request)
    args = ("echo ran >>README.md; echo out | tee /work/output", "--check", "grep -q ran README.md")
    assert attested(world, world.turn(*args, *FLY)) == attested(world, world.turn(*args))
    assert seen and api.names() == []


def test_command_killed_in_mid_turn_is_an_error_and_is_undone(world):
    api = Api(world.emulator("--misbehave", "f7"))
    world.cli("sprite", *FLY, "create", "box")
    ran = world.cli("run", "echo ran >/work/runs; sleep 30", *FLY, "--sprite", "box", expect=3)
    assert "unknown" in ran.stderr
    assert api.read("box", "/work/runs") is None
    assert json.loads(world.cli("list", "--json").stdout) == []


def test_silent_turn_outlasts_the_services_idle_limit_on_one_connection(world):
    relay = Relay(world.emulator("--misbehave", "idle"))
    world.turn("sleep 33", *FLY, "--no-dir", env={"SPRITES_BASE_URL": relay.url})
    relay.close()
    assert sum("/exec?" in request and "spool.sh" in request for request in relay.requests()) == 1


def test_emulator_refuses_every_route_without_its_token(world, api, box):
    routes = ["GET ", "POST ", "DELETE /box", "GET /box/fs/read?path=/work/project/README.md", "POST /box/checkpoint"]
    routes += ["POST /box/exec?cmd=true", "POST /box/policy/network"]
    for token in None, "", "wrong", SPRITES_TOKEN + "x":
        for route in routes:
            assert api.request(*route.split(" "), token=token) == (401, b'{"error":"authentication failed"}'), route
    assert api.names() == ["box"]


@pytest.mark.parametrize("env", [{}, {"SPRITES_API_TOKEN": ""}], ids=["unset", "empty"])
def test_emulator_does_not_start_without_a_token(world, env):
    assert "SPRITES_API_TOKEN" in world.cli("emulate", "--listen", "0", env=env, expect=2, timeout=30).stderr


def test_emulator_listens_on_loopback_unless_told_otherwise(world):
    emulator = world.start("emulate", "--listen", "0", env={"SPRITES_API_TOKEN": SPRITES_TOKEN})
    assert emulator.stdout.readline().startswith(b"http://127.0.0.1:")


def test_output_that_reopens_its_stream_is_whole(world):
    world.emulator()
    agent = "echo first; echo second >/dev/stdout; echo one >&2; echo two >/dev/stderr"
    assert len({world.turn(agent, "--no-dir", "--backend", name)["attestationRef"] for name in ("local", "fly")}) == 1
