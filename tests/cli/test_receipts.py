"""What a statement says, who signs it, and what `export` and `verify` make of it."""

import base64
import itertools
import json
import os
import shutil
import signal
import stat

import pytest
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import PrivateFormat
from support.evidence import (
    BUNDLE,
    Key,
    answer,
    contents,
    export,
    holding,
    notices,
    payload,
    sha256,
    stand_in_claude,
    verify,
    wait_for_line,
)

WORK = "echo changed >README.md; mkdir -p src; echo new >src/new.txt; echo result >/work/output"
FILES = ["changes.patch", "output", "transcript.json", "tree.json", BUNDLE]
PASSED = ("passed", set())
SECRET = "dummy-s3cret-0123456789"
WITH_SECRET = {"env": {"TOKEN": SECRET}}


@pytest.fixture
def receipt(world):
    world.turn(WORK)
    return export(world)


def by_name(resources):
    return {resource["name"]: resource.get("digest") for resource in resources if "name" in resource}


def test_the_statement_binds_inputs_and_outputs(world):
    image = b"\x89PNG\r\n\x1a\n" + bytes(32)
    world.write({"shot.png": image}, world.root)
    world.commit({".gitignore": "node_modules\n"})
    world.write({"node_modules/a.js": ""})
    limits = ["--timeout", "90s", "--allow-host", "allowed.invalid", "--env", "MODE=fast"]
    turn = world.turn(WORK, "the prompt", "--image", world.root / "shot.png", *limits)
    statement, receipt = world.statement(turn), export(world)
    definition, details = statement["predicate"]["buildDefinition"], statement["predicate"]["runDetails"]

    assert by_name(statement["subject"]) == {
        turn["attestationRef"]: {"sha256": sha256((receipt / "transcript.json").read_bytes())},
        "changes.patch": {"sha256": sha256(world.cli("diff").stdout)},
        "tree.json": {"sha256": sha256((receipt / "tree.json").read_bytes())},
        "output": {"sha256": sha256("result\n")},
    }
    assert world.observed(turn, "result-tree") == {"treeId": turn["changes"]["resultTree"]}
    base_manifest = export(world, world.turn("true")["id"], name="base") / "tree.json"
    assert by_name(definition["resolvedDependencies"]) == {
        "base-tree": {
            "sha256": sha256(base_manifest.read_bytes()),
            "gitTree": world.git("rev-parse", "HEAD^{tree}").strip(),
        },
        "base-commit": {"gitCommit": world.git("rev-parse", "HEAD").strip()},
        "node_modules": None,
    }
    asked = definition["externalParameters"]
    assert asked["promptDigest"] == f"sha256:{sha256('the prompt')}"
    # chant hashes an image's base64 text.
    assert asked["images"] == [{"mediaType": "image/png", "digest": f"sha256:{sha256(base64.b64encode(image))}"}]
    assert asked["env"] == ["MODE"]
    assert asked["limits"] == {"timeoutMs": 90_000, "allowHosts": ["allowed.invalid"]}
    world.cli("component", world.root / "component")
    component = sha256((world.root / "component/run-agent.wasm").read_bytes())
    assert details["builder"] == {"id": "urn:run-agent:builder:local", "version": {"component": f"sha256:{component}"}}
    times = turn["turn"]
    assert details["metadata"] == {
        "invocationId": turn["id"],
        "startedOn": times["startedAt"],
        "finishedOn": times["endedAt"],
    }


def test_model_calls_are_what_the_host_saw_and_not_what_the_agent_claims(world):
    call = """curl -sf "$ANTHROPIC_BASE_URL/v1/messages" -H "x-api-key: $ANTHROPIC_API_KEY" -o /dev/null \
        -H content-type:application/json -d '{"model":"used","messages":[]}'"""
    stand_in_claude(world, [{**answer("Done."), "usage": {"input_tokens": 1, "output_tokens": 1}}], f"{call}; {call}")
    turn = world.turn("claude", "go", "--model", "asked")
    seen = world.observed(turn, "model-calls")
    assert (seen["models"], seen["requests"], seen["inputTokens"], seen["outputTokens"]) == (["used"], 2, 200, 40)
    assert world.statement(turn)["predicate"]["buildDefinition"]["externalParameters"]["model"] == "asked"


def test_a_receipt_holds_no_prompt_output_or_value(world):
    stand_in_claude(world, [answer("private-answer")], "echo private-stderr >&2")
    private = ["--system-prompt", "private-system", "--env", "A=private-value", "--env", "TOKEN", "--keep-transcript"]
    check = "echo private | sed s/$/-check/"
    turn = world.turn("claude", "private-prompt", *private, "--check", check, **WITH_SECRET)
    assert turn["answer"] == "private-answer"
    receipt = export(world)
    for text in ["private-", SECRET, world.env["ANTHROPIC_API_KEY"], str(world.root)]:
        assert holding(receipt, text) == []
        assert text.encode() not in payload(receipt)


def test_turns_on_one_sprite_link_to_the_one_before(world):
    def previous(turn):
        return by_name(world.statement(turn)["predicate"]["buildDefinition"]["resolvedDependencies"]).get(
            "previous-turn"
        )

    world.cli("sprite", "create", "box")
    first, second = (world.turn(f"echo {n} >>log", "--sprite", "box") for n in (1, 2))
    link = {"sha256": sha256(world.cli("show", first["id"], "--statement").stdout)}
    assert (previous(first), previous(second)) == (None, link)
    assert second["changes"]["baseTree"] == first["changes"]["resultTree"]
    world.cli("rollback", second["id"])
    assert previous(world.turn("true", "--sprite", "box")) == link


def test_racing_processes_make_one_private_key(each_user):
    world = each_user
    racers = [world.start("key", umask=0) for _ in range(8)]
    results = [(*racer.communicate(timeout=120), racer.returncode) for racer in racers]
    assert set(results) == {(world.cli("key").stdout.encode(), b"", 0)}
    assert holding(world.store, "PRIVATE KEY") == ["signing-key.pem"]
    assert stat.S_IMODE((world.store / "signing-key.pem").stat().st_mode) == 0o600
    assert stat.S_IMODE(world.store.stat().st_mode) == 0o700


def test_a_damaged_key_is_reported_and_not_replaced(world):
    world.cli("key")
    (world.store / "signing-key.pem").write_text("damaged")
    assert "signing-key.pem" in world.cli("run", "true", expect=3).stderr
    assert (world.store / "signing-key.pem").read_text() == "damaged"


@pytest.mark.parametrize("form", [PrivateFormat.PKCS8, PrivateFormat.TraditionalOpenSSL], ids=["pkcs8", "sec1"])
@pytest.mark.parametrize("given", ["text", "path"])
def test_a_supplied_key_signs_and_is_neither_kept_nor_seen(world, given, form):
    key = Key(world.root, form=form)
    ci = {"env": {"RUN_AGENT_SIGNING_KEY": key.private.read_text() if given == "text" else str(key.private)}}
    world.turn(f"(env; cat {key.private}) >/work/output; true", **ci)
    assert world.cli("key", **ci).stdout == key.public.read_text()
    receipt = export(world)
    assert verify(world, receipt, "--key", key.public) == verify(world, receipt, **ci) == PASSED
    assert verify(world, receipt) == ("forged", {BUNDLE})
    assert holding(world.store, "PRIVATE KEY") == holding(receipt, "PRIVATE KEY") == []


@pytest.mark.parametrize("kind", ["missing", "public", "p384", "cut", "bare base64"])
def test_a_bad_supplied_key_starts_nothing_and_is_not_echoed(world, kind):
    key = Key(world.root, curve=ec.SECP384R1 if kind == "p384" else ec.SECP256R1)
    text = key.private.read_text()
    body = "".join(text.splitlines()[1:-1])
    value = {"missing": world.root / "none", "public": key.public, "p384": text, "cut": text[:150], "bare base64": body}
    error = world.cli("run", "true", env={"RUN_AGENT_SIGNING_KEY": str(value[kind])}, expect=2).stderr
    assert "RUN_AGENT_SIGNING_KEY" in error and body[40:60] not in error
    assert json.loads(world.cli("list", "--json").stdout) == []


def test_a_supplied_key_in_the_project_is_refused(world):
    key = Key(world.project)
    assert key.private.name in world.cli("run", "true", env={"RUN_AGENT_SIGNING_KEY": "ci.pem"}, expect=2).stderr


def test_an_exported_receipt_verifies_with_no_store(world, receipt):
    assert sorted(contents(receipt)) == FILES
    assert payload(receipt) == world.cli("show", "--statement", text=False).stdout
    assert contents(export(world, name="again/nested")) == contents(receipt)
    assert verify(world) == PASSED
    (world.root / "own.pub").write_text(world.cli("key").stdout)
    shutil.rmtree(world.store)
    assert world.cli("verify", receipt, "--key", world.root / "own.pub").stdout.startswith("Verified")
    assert not world.store.exists()


def test_a_turn_with_no_project_exports_only_what_it_has(world):
    receipt = export(world, world.turn("true", "--no-dir")["id"])
    assert sorted(contents(receipt)) == ["transcript.json", BUNDLE]
    assert verify(world, receipt) == PASSED
    assert verify(world, receipt, "--tree", ".") == ("rejected", {"tree"})
    assert verify(world, receipt, "--base", "HEAD") == ("rejected", {"base"})


def test_export_takes_an_empty_folder_and_overwrites_nothing(world, receipt):
    world.write({"full/mine": "mine", "file": "mine"}, world.root / "out")
    before = contents(world.root / "out")
    for name in ("full", "file"):
        assert name in world.cli("export", world.root / "out" / name, expect=2).stderr
    assert contents(world.root / "out") == before
    (world.root / "empty").mkdir()
    assert contents(export(world, name="empty")) == contents(receipt)


def test_export_to_the_current_folder_leaves_the_shell_in_the_receipt(world):
    turn = world.turn(WORK)
    (world.root / "here").mkdir()
    script = f'"$0" export . {turn["id"]} && ls'
    assert world.call(["sh", "-c", script, world.binary], cwd=world.root / "here").stdout.split() == FILES


def flip(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


def link_to_a_copy(path):
    path.symlink_to(path.rename(path.parent.with_name(f"{path.parent.name}-moved")))


DAMAGE = {
    "changed": flip,
    "extended": lambda path: path.write_bytes(path.read_bytes() + b"x"),
    "emptied": lambda path: path.write_bytes(b""),
    "removed": os.unlink,
    "link": link_to_a_copy,
    "fifo": lambda path: (path.unlink(), os.mkfifo(path)),
    "folder": lambda path: (path.unlink(), path.mkdir()),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_damage_to_any_file_is_named(world, receipt, damage):
    for name in FILES:
        copy = shutil.copytree(receipt, world.root / f"copy-{name}")
        DAMAGE[damage](copy / name)
        assert verify(world, copy) == ("forged", {name})


def test_a_file_of_another_turn_or_under_another_name_is_named(world, receipt):
    world.turn("echo other >README.md; echo other >/work/output")
    other = export(world, name="other")
    for name in FILES:
        copy = shutil.copytree(receipt, world.root / f"copy-{name}")
        shutil.copy(other / name, copy)
        assert verify(world, copy) == ("forged", set(FILES) - {BUNDLE} if name == BUNDLE else {name})
    for pair in itertools.combinations(FILES, 2):
        copy = shutil.copytree(receipt, world.root / "-".join(pair))
        for source, target in (pair, pair[::-1]):
            shutil.copy(receipt / source, copy / target)
        verdict, named = verify(world, copy)
        assert verdict == "forged" and named and named <= set(pair)


@pytest.mark.parametrize("name", ["notes", ".hidden", "tree", "artifacts/extra", "artifacts/output", "sub/output"])
def test_an_added_file_is_named(world, receipt, name):
    world.write({name: "result\n"}, receipt)
    verdict, (named,) = verify(world, receipt)
    assert verdict == "forged" and name.startswith(named)


def test_a_published_artifact_is_exported_and_checked(world):
    declaration = world.root / "host.json"
    declaration.write_text(json.dumps({"storageDir": str(world.root / "artifacts")}))
    arguments = {"action": "publish", "name": "report.txt", "content": "report"}
    call = {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": {"name": "Artifact", "arguments": arguments}}
    world.turn('(cat; echo) | sh -c "$RUN_AGENT_ARTIFACT_TOOL"', json.dumps(call), "--artifact-host", declaration)
    receipt = export(world)
    (artifact,) = (receipt / "artifacts").iterdir()
    assert artifact.read_text() == "report" and verify(world, receipt) == PASSED
    for damage in (flip, os.unlink):
        damage(artifact)
        assert verify(world, receipt) == ("forged", {f"artifacts/{artifact.name}"})


def test_a_malformed_bundle_gets_a_short_refusal(world, receipt):
    good = (receipt / BUNDLE).read_text()

    def envelope(**fields):
        bundle = json.loads(good)
        bundle["dsseEnvelope"].update(fields)
        return json.dumps(bundle)

    signatures = json.loads(good)["dsseEnvelope"]["signatures"]
    edited = payload(receipt).replace(b"changed", b"chAnged")
    for text in [
        *(good[:size] for size in (1, len(good) // 2, len(good) - 1)),
        "null",
        "[" * 1_000_000,
        '{"verificationMaterial":{"certificate":' + "[" * 1_000_000,
        '{"' + "x" * 1_000_000 + '":1}',
        good + " " * (9 << 20),
        good.replace('"payload":', '"payload":"e30=","payload":'),
        envelope(signatures=[]),
        envelope(signatures=signatures * 2),
        envelope(signatures=[{"sig": ""}]),
        envelope(signatures=[{"sig": base64.b64encode(bytes(64)).decode()}]),
        envelope(payload="!"),
        envelope(payload=base64.b64encode(edited).decode()),
    ]:
        (receipt / BUNDLE).write_text(text)
        said = world.cli("verify", receipt, expect=1).stdout
        assert said.startswith("Forged") and BUNDLE in said and len(said) < 1000, text[:80]


@pytest.mark.parametrize("name", [BUNDLE, "transcript.json", "tree.json"])
def test_an_oversized_document_is_refused_unread(world, receipt, name):
    os.truncate(receipt / name, 1 << 40)
    said = world.cli("verify", receipt, expect=1, timeout=30).stdout
    assert name in said and "limit" in said


def test_an_added_file_is_refused_unread(world, receipt):
    (receipt / "huge").touch()
    os.truncate(receipt / "huge", 1 << 40)
    assert verify(world, receipt, timeout=10) == ("forged", {"huge"})


@pytest.mark.parametrize(
    ("old", "new", "named"),
    [
        ("https://slsa.dev/provenance/v1", "https://spdx.dev/Document", "predicateType"),
        ("https://chant.dev/agent-turn/v1", "https://example.invalid/build/v1", "buildType"),
        ("Statement/v1", "Statement/v0.1", "_type"),
    ],
)
def test_predicate_type_of_another_kind_is_refused_though_validly_signed(world, receipt, old, new, named):
    key, statement = Key(world.root), payload(receipt)
    key.sign(receipt, statement)
    assert verify(world, receipt, "--key", key.public) == PASSED
    key.sign(receipt, statement.replace(old.encode(), new.encode()))
    assert verify(world, receipt, "--key", key.public) == ("forged", {named})


def test_a_validly_signed_statement_must_make_sense(world, receipt):
    key, statement = Key(world.root), payload(receipt)
    for text in [
        b"\xff",
        b"[" * 1_000_000,
        b" " * (5 << 20) + statement,
        json.dumps({**json.loads(statement), "subject": []}).encode(),
        statement.replace(b'"turnExitCode":0', b'"turnExitCode":1'),
        statement.replace(b'"name":"output"', b'"name":"../receipt/output"'),
    ]:
        key.sign(receipt, text)
        assert verify(world, receipt, "--key", key.public)[0] == "forged", text[:80]
    key.sign(receipt, statement, "application/json")
    assert verify(world, receipt, "--key", key.public) == ("forged", {BUNDLE})


def test_only_the_given_keys_are_trusted(world, receipt):
    foreign, other = Key(world.root), Key(world.root, "other")
    assert verify(world, receipt, "--key", foreign.public) == ("forged", {BUNDLE})
    foreign.sign(receipt, payload(receipt))
    assert "--key" in world.cli("verify", receipt, expect=1).stderr
    assert verify(world, receipt, "--key", other.public, "--key", foreign.public) == PASSED
    for bad in (foreign.private, world.root / "none"):
        assert bad.name in world.cli("verify", receipt, "--key", bad, expect=2).stderr


def test_a_key_inside_the_receipt_is_never_trusted(world, receipt):
    key = Key(world.root)
    key.sign(receipt, payload(receipt))
    inside = shutil.copy(key.public, receipt / "key.pub")
    (world.root / "alias.pub").symlink_to(inside)
    assert verify(world, receipt) == ("forged", {BUNDLE})
    for path in (inside, world.root / "alias.pub"):
        assert "came with it" in world.cli("verify", receipt, "--key", path, expect=1).stderr


@pytest.mark.parametrize("in_git", [True, False], ids=["git", "plain"])
@pytest.mark.parametrize(
    ("edit", "named"),
    [
        ("touch README.md; mkdir empty", set()),
        ("echo chAnged >README.md; rm src/new.txt; touch src/extra", {"README.md", "src/new.txt", "src/extra"}),
        ("chmod +x README.md", {"README.md"}),
        ("mv README.md ..; ln -s ../README.md .", {"README.md"}),
        ("mv src ..; ln -s ../src .", {"src", "src/new.txt"}),
        ("git init -q nested; echo x >nested/a", {"nested/a"}),
    ],
    ids=["same", "edited", "mode", "link", "linked folder", "nested repository"],
)
def test_tree_names_the_paths_that_differ(world, receipt, edit, named, in_git):
    world.cli("apply")
    world.call(["sh", "-ec", edit if in_git else f"rm -rf .git; {edit}"])
    assert verify(world, receipt, "--tree", ".") == ("rejected" if named else "passed", named)


def test_tree_overlooks_ignored_files_and_the_receipt_but_nothing_committed(world):
    world.commit({".gitignore": "build\n"})
    world.turn(WORK)
    assert verify(world, "--tree", ".") == ("rejected", {"README.md", "src/new.txt"})
    world.cli("apply")
    world.write({"build/out": "x"})
    world.cli("export", "./receipt")
    assert verify(world, "./receipt", "--tree", ".") == PASSED
    world.git("add", "-f", "build/out")
    assert verify(world, "./receipt", "--tree", ".") == ("rejected", {"build/out"})


def test_tree_names_an_added_submodule_that_is_not_checked_out(world, receipt):
    world.cli("apply")
    (world.project / "vendor").mkdir()
    world.git("update-index", "--add", "--cacheinfo", f"160000,{'1' * 40},vendor")
    assert verify(world, receipt, "--tree", ".") == ("rejected", {"vendor"})


def test_a_pull_request_passes_the_gate_in_a_clone(world):
    world.commit({"odd %41 \u00e9\n.txt": "x", os.fsdecode(b"\xff"): "x"})
    world.git("checkout", "-qb", "change")
    world.turn(f"{WORK}; ln -s README.md link; chmod +x src/new.txt", "--check", "test -f src/new.txt")
    world.cli("apply", "--commit")
    (world.root / "agent.pub").write_text(world.cli("key").stdout)
    world.git("clone", "-q", ".", world.root / "clone")
    gate = ["--key", "../agent.pub", "--tree", ".", "--require-check", "test -f src/new.txt"]
    reviewer = {"cwd": world.root / "clone", "env": {"RUN_AGENT_HOME": str(world.root / "reviewer")}}
    receipt = export(world)
    assert verify(world, receipt, *gate, "--base", "origin/main", **reviewer) == PASSED
    assert verify(world, receipt, *gate, "--base", "HEAD", **reviewer) == ("rejected", {"base"})


@pytest.mark.parametrize("committed", [False, True])
def test_base_catches_hand_edits_before_an_empty_turn(world, committed):
    world.git("tag", "start")
    (world.commit if committed else world.write)({"README.md": "by hand\n"})
    world.turn("true", "--check", "true")
    for target in ([], [export(world)]):
        gate = [*target, "--tree", ".", "--require-check", "true"]
        assert verify(world, *gate) == PASSED
        assert verify(world, *gate, "--base", "start") == ("rejected", {"base"})


@pytest.mark.parametrize("args", [["--base", "nowhere"], ["--base=--all"], ["--base", ""], ["--tree", "nowhere"]])
def test_a_gate_that_cannot_be_judged_is_bad_input(world, receipt, args):
    assert "Verified" not in world.cli("verify", receipt, *args, expect=2).stdout


@pytest.mark.parametrize(
    ("ran", "required"), [(None, "true"), ("true", "make test"), ("false || true", "false"), ("false", "false")]
)
def test_require_check_wants_that_very_command_to_have_passed(world, ran, required):
    world.turn("true", *(["--check", ran] if ran else []), expect=None)
    assert verify(world, export(world), "--allow-failed", "--require-check", required) == ("rejected", {"check"})


@pytest.mark.parametrize(
    ("args", "code", "named", "allow"),
    [
        (["exit 7"], 1, "turn", "--allow-failed"),
        (["sleep 300", "--timeout", "1s"], 124, "turn", "--allow-failed"),
        (["true", "--check", "false"], 1, "check", "--allow-failed"),
        (["true", "--backend", "fake"], 0, "builder", "--allow-fake"),
    ],
    ids=["failed", "interrupted", "failed check", "fake"],
)
def test_authentic_but_failed_is_told_from_forged(world, args, code, named, allow):
    receipt = export(world, world.turn(*args, expect=code)["id"])
    assert world.cli("verify", receipt, expect=1).stdout.startswith("Authentic, but failed")
    (other,) = {"--allow-failed", "--allow-fake"} - {allow}
    assert verify(world, receipt, other) == ("rejected", {named})
    assert verify(world, receipt, allow) == PASSED
    flip(receipt / "transcript.json")
    assert world.cli("verify", receipt, allow, expect=1).stdout.startswith("Forged")


def test_a_cancelled_turn_is_signed_with_its_partial_work(world):
    running = world.start("run", "--json", "echo half >README.md; echo ready; sleep 300")
    wait_for_line(running, "ready")
    running.send_signal(signal.SIGINT)
    turn = json.loads(running.communicate(timeout=60)[0])
    receipt = export(world)
    assert running.returncode == 130 and world.observed(turn, "interruption") == {"reason": "cancelled"}
    assert verify(world, receipt) == ("rejected", {"turn"}) and "+half" in (receipt / "changes.patch").read_text()


@pytest.mark.parametrize("code", [0, 1])
@pytest.mark.parametrize("agent", ["command", "claude"])
def test_secrets_in_evidence_echoed_are_kept_nowhere(world, agent, code):
    echo = 'echo "$TOKEN"; echo "$TOKEN" >&2; printf %.9s "$TOKEN"; sleep 0.05; echo "${TOKEN#?????????}"'
    if agent == "claude":
        stand_in_claude(world, [answer(f"It is {SECRET}", failed=bool(code))], echo)
    command = "claude" if agent == "claude" else f"{echo}; exit {code}"
    args = ["findable-prompt", "--env", "TOKEN", "--keep-transcript", "--check", "echo $TOKEN"]
    shown = [world.cli("run", command, *args, expect=code, **WITH_SECRET)]
    shown += [world.cli("show", *form) for form in ([], ["--json"], ["--html"], ["--statement"], ["--transcript"])]
    assert [done.args for done in shown if SECRET in done.stdout + done.stderr] == []
    assert holding(world.store, "findable-prompt")
    assert holding(world.store, SECRET) == holding(export(world), SECRET) == []


@pytest.mark.parametrize(
    ("args", "where"),
    [
        (["echo $TOKEN >leak.txt"], "leak.txt"),
        (["printf '\\0\\377%s\\0' $TOKEN >leak.bin"], "leak.bin"),
        (["(head -c 1048570 /dev/zero; echo $TOKEN) >big.bin"], "big.bin"),
        (["ln -s $TOKEN link"], "link"),
        (["touch $TOKEN"], "patch"),
        (["echo $TOKEN >/work/output"], "output"),
        ([f"true {SECRET}"], "agent's command"),
        (["true", "--check", f"true {SECRET}"], "check's command"),
        (["true", "--source-ref", SECRET], "statement"),
    ],
    ids=["text", "binary", "large", "link", "name", "output", "agent", "check", "source ref"],
)
def test_secrets_in_evidence_written_stop_export_and_apply(world, args, where):
    before = contents(world.project)
    message = notices(world.turn(*args, "--env", "TOKEN", **WITH_SECRET))["secret.found"]
    refusals = [world.cli(*command, expect=1).stderr for command in (["export", "receipt"], ["apply"])]
    for said in [message, *refusals]:
        assert "TOKEN" in said and where in said and SECRET not in said
    assert contents(world.project) == before
    assert SECRET not in world.cli("show", "--html").stdout
    assert verify(world, export(world, "--allow-secrets")) == PASSED
    world.cli("apply", "--allow-secrets")


@pytest.mark.parametrize("data", [SECRET, f"\0{SECRET}"], ids=["text", "binary"])
def test_secrets_in_evidence_include_a_provider_key_in_a_removed_file(world, data):
    world.commit({"config": data})
    turn = world.turn("rm config", env={"ANTHROPIC_API_KEY": SECRET})
    assert "ANTHROPIC_API_KEY" in notices(turn)["secret.found"]
    world.cli("export", "receipt", expect=1)


@pytest.mark.parametrize(("option", "value"), [("TOKEN", "1234567"), ("MODE=production", "")], ids=["short", "setting"])
def test_short_values_and_settings_may_be_written(world, option, value):
    assert notices(world.turn("echo $TOKEN$MODE >file", "--env", option, env={"TOKEN": value})) == {}
    assert verify(world, export(world)) == PASSED
