"""The committed component in the Node and Python hosts of `examples/`."""

import json
import shutil
import subprocess
import sys
from datetime import UTC, datetime, timedelta
from pathlib import Path
from types import SimpleNamespace

import pytest
from sprites import SpritesClient
from support.world import NODE, REPOSITORY, SPRITES_TOKEN
from wasmtime.component import Variant

EXAMPLES, DRIVERS = REPOSITORY / "examples", Path(__file__).with_name("node")
VECTORS_FILE = REPOSITORY / "tests/vectors/chant-0.51.json"
VECTORS = json.loads(VECTORS_FILE.read_text())
NODE_ENV = {"PATH": f"{NODE.parent}:/usr/bin:/bin", "npm_config_update_notifier": "false"}
HOSTS = ["node", "python"]


@pytest.fixture(scope="module")
def node_example(tmp_path_factory):
    """A copy, since `npm start` rewrites the generated code."""
    root = tmp_path_factory.mktemp("hosts")
    copy = root / "examples/node"
    shutil.copytree(EXAMPLES / "node", copy, ignore=shutil.ignore_patterns("node_modules", "generated", "out"))
    (copy / "node_modules").symlink_to(EXAMPLES / "node/node_modules")
    (root / "host").symlink_to(REPOSITORY / "host")
    subprocess.run(["npm", "run", "generate"], cwd=copy, env={**NODE_ENV, "HOME": str(root)}, check=True)
    return copy


@pytest.fixture(scope="module")
def python_example():
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(EXAMPLES / "python")
        import component
        import fly
    return SimpleNamespace(load=component.load, record=component.record, Refusal=component.Refusal, Fly=fly.Fly)


@pytest.fixture(params=HOSTS)
def example(request, world):
    """Runs an example as its README says, and returns the finished process."""
    if request.param == "node":
        argv = ["npm", "start", "--silent", "--prefix", request.getfixturevalue("node_example"), "--"]
    else:
        argv = [sys.executable, EXAMPLES / "python/main.py"]
    return lambda *args, **options: world.call([*argv, *args], env=NODE_ENV, **options)


def public_key(world):
    return world.store / "signing-key.pub"


@pytest.mark.parametrize("misbehave", [[], ["lossy", "f2", "f8"]], ids=["clean", "lossy"])
def test_example_gives_the_same_digest_as_the_command_and_rolls_back(world, example, misbehave):
    url = world.emulator(*(f"--misbehave={how}" for how in misbehave))
    ours = world.turn("tr a-z A-Z | tee /work/output", "hello", "--no-dir", "--component", "example")
    world.cli("export", "receipt", ours["id"])
    printed = dict(line.split(": ", 1) for line in example("receipt", public_key(world)).stdout.splitlines())
    result = json.loads(printed.pop("result"))
    assert (result["attestationRef"], result["provenance"]) == (ours["attestationRef"], ours["provenance"])
    assert printed == {
        "after the turn": "HELLO",
        "after the rollback": "no-such-file",
        "receipt": "passed",
    }
    with SpritesClient(SPRITES_TOKEN, base_url=url) as client:
        assert client.list_all_sprites() == []


@pytest.mark.parametrize("own_key", [False, True], ids=["throwaway-key", "given-key"])
def test_the_node_example_starts_an_emulator_and_writes_a_receipt_that_verifies(world, node_example, own_key):
    env = {**NODE_ENV, "PATH": f"{world.root}/bin:{NODE_ENV['PATH']}"}
    (world.root / "bin").mkdir()
    (world.root / "bin/run-agent").symlink_to(world.binary)
    if own_key:
        world.cli("key")
        env["RUN_AGENT_SIGNING_KEY"] = str(world.store / "signing-key.pem")
    world.call(["npm", "start", "--prefix", node_example], env=env)
    trusted = [] if own_key else ["--key", node_example / "out/key.pub"]
    assert world.cli("verify", node_example / "out/receipt", *trusted).stdout.startswith("Verified: example/")


def test_example_checks_a_projects_receipt_and_refuses_a_changed_patch(world, example):
    world.emulator()
    world.turn("echo more >>README.md")
    world.cli("export", "receipt")
    assert "receipt: passed" in example("receipt", public_key(world)).stdout
    (world.project / "receipt/changes.patch").write_text("")
    refused = example("receipt", public_key(world), expect=1)
    assert "receipt: forged" in refused.stdout
    assert "changes.patch: it is not what was attested" in refused.stderr


def test_example_refuses_a_receipt_that_another_key_signed(world, example):
    world.emulator()
    world.turn("true")
    world.cli("export", "receipt")
    (world.root / "other.pub").write_text(world.cli("key", env={"RUN_AGENT_HOME": str(world.root / "other")}).stdout)
    assert "not by a trusted key" in example("receipt", world.root / "other.pub", expect=1).stderr


def test_node_runs_turns_side_by_side_and_undoes_one_whose_backend_throws(node_example):
    printed = subprocess.check_output([NODE, DRIVERS / "turns.mjs", node_example / "component.ts"], env={})
    assert json.loads(printed) == ["completed", "completed", "destroyed", "destroyed"]


@pytest.mark.parametrize("operation", ["exec", "next"])
def test_python_undoes_a_turn_whose_backend_raises(python_example, operation):
    def fault(*_):
        raise KeyError("a fault in the backend")

    def ignore(*_):
        pass

    process = SimpleNamespace(write=ignore, close_stdin=ignore, next=fault)
    start = fault if operation == "exec" else lambda *_: process
    sprites = SimpleNamespace(create=ignore, checkpoint=lambda *_: "v1", write_files=ignore, exec=start, destroy=ignore)
    call = python_example.load(sprites)
    request = call("records.parse-request", b'{"agent": "true", "task": {"prompt": ""}}').payload
    failure = call("turns.run", request, call("turns.default-settings", "demo", "urn:test")).payload
    assert failure.aftermath.tag == "destroyed"


@pytest.mark.parametrize("misbehave", [[], ["--misbehave=f8"]], ids=["clean", "f8"])
@pytest.mark.parametrize("host", HOSTS)
def test_host_tells_its_errors_apart(world, request, host, misbehave):
    url = world.emulator(*misbehave)
    script = [
        (["create", "box", None], "ok"),
        (["create", "box", None], "name-taken"),
        (["read_file", "box", "/work/absent", "parse"], "no-such-file"),
        (["read_file", "box", "/work", "parse"], "not-a-file"),
        (["restore", "box", {"tag": "id", "val": "v9"}], "no-such-checkpoint"),
        (["restore", "box", {"tag": "comment", "val": ""}], "no-such-checkpoint"),
        (["destroy", "box"], "ok"),
        (["destroy", "box"], "ok"),
        (["read_file", "box", "/work/absent", "parse"], "no-such-sprite"),
        (["checkpoint", "box", "pre-run"], "no-such-sprite"),
        (["restore", "box", {"tag": "id", "val": "v1"}], "no-such-sprite"),
    ]
    calls, expected = map(list, zip(*script, strict=True))
    if host == "node":
        folder = request.getfixturevalue("node_example")
        sdk = folder / "node_modules/@fly/sprites/dist/index.js"
        got = json.loads(world.call([NODE, DRIVERS / "errors.mjs", folder / "fly.ts", sdk, json.dumps(calls)]).stdout)
    else:
        with SpritesClient(SPRITES_TOKEN, base_url=url) as client:
            got = [python_outcome(request.getfixturevalue("python_example"), client, *call) for call in calls]
    assert got == expected


def python_outcome(host, client, name, *args):
    try:
        getattr(host.Fly(client), name)(*(Variant(*arg.values()) if isinstance(arg, dict) else arg for arg in args))
    except host.Refusal as refusal:
        return refusal.args[0]
    return "ok"


def scripted(host, sprite):
    events = [
        Variant("stdout", sprite["stdout"].encode()),
        Variant("stderr", sprite["stderr"].encode()),
        Variant("exited", host.record(code=sprite["exitCode"], digests=None)),
    ]

    def read_file(*_):
        if sprite["output"] is None:
            raise host.Refusal("no-such-file")
        return sprite["output"].encode()

    def ignore(*_):
        pass

    process = SimpleNamespace(write=ignore, close_stdin=ignore, next=lambda _: Variant("ok", events.pop(0)))
    return SimpleNamespace(
        checkpoint=lambda *_: sprite["checkpointId"], write_files=ignore, exec=lambda *_: process, read_file=read_file
    )


def nanoseconds(time):
    return (datetime.fromisoformat(time) - datetime.fromtimestamp(0, UTC)) // timedelta(microseconds=1) * 1000


def camel_case(record):
    return {name[0] + name.title().replace("-", "")[1:]: value for name, value in vars(record).items()}


def python_turn(host, vector):
    times = [nanoseconds(vector["expected"]["output"]["turn"][key]) for key in ("startedAt", "endedAt")]
    call = host.load(scripted(host, vector["sprite"]), lambda: times.pop(0))
    request = call("records.parse-request", json.dumps(vector["input"]).encode()).payload
    result = call("turns.run", request, call("turns.default-settings", vector["component"], vector["builderId"])).result
    asked = vector.get("statementOptions", {})
    options = host.record(
        builder_id=vector["builderId"], invocation_id=asked.get("invocationId"), finished_on=asked.get("finishedOn")
    )
    entry = call("records.archive-entry", vector["component"], result).payload
    return {
        "output": call("records.result-json", result),
        "statement": call("records.statement", request.agent, result, options),
        "archiveEntry": json.loads(json.dumps(entry, default=camel_case)),
    }


def python_transcript(record, params):
    return record(
        agent=params["agent"],
        prompt=params["prompt"],
        images=[record(**image) for image in params.get("images", [])],
        status=params["turn"]["status"],
        exit_code=params["turn"]["exitCode"],
        stdout=params["stdout"].encode(),
        stderr=params["stderr"].encode(),
        files=[record(**file) for file in params["artifacts"]["files"]],
        diff=params["artifacts"].get("diff"),
    )


@pytest.fixture(scope="module", params=HOSTS)
def computed(request):
    """What one host gives for every vector, in the vectors' order."""
    host = request.getfixturevalue(f"{request.param}_example")
    if request.param == "node":
        argv = [NODE, DRIVERS / "vectors.mjs", host / "component.ts", VECTORS_FILE]
        return json.loads(subprocess.check_output(argv, env={}))
    call = host.load(None)
    transcripts = [python_transcript(host.record, vector["params"]) for vector in VECTORS["transcripts"]]
    return {
        "turns": [python_turn(host, vector) for vector in VECTORS["turns"]],
        "transcripts": [call("records.transcript-digest", transcript) for transcript in transcripts],
        "refs": [call("records.extract-digest", vector["ref"]) for vector in VECTORS["refs"]],
    }


def test_turns_give_chants_bytes(computed):
    for vector, got in zip(VECTORS["turns"], computed["turns"], strict=True):
        output = json.dumps(vector["expected"]["output"], separators=(",", ":"), ensure_ascii=False)
        assert got == {**vector["expected"], "output": output}, vector["name"]


@pytest.mark.parametrize("kind", ["transcripts", "refs"])
def test_digests_are_chants(computed, kind):
    assert computed[kind] == [vector["expected"] for vector in VECTORS[kind]]
