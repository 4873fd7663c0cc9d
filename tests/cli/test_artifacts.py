"""The Artifact tool, through $RUN_AGENT_ARTIFACT_TOOL."""

import hashlib
import json
import os
import pty
import random
import select
from pathlib import Path

import pytest
from support import artifact_client
from support.agents import notices, output_of, said

CLIENT = Path(artifact_client.__file__).read_text()
LIST_TOOLS = "report(Client().ask('tools/list')['result']['tools'])"


class Host:
    """A declaration, and turns that run with it."""

    def __init__(self, world):
        self.world, self.store, self.file = world, world.root / "artifacts", world.root / "host.json"
        self.options = ["--artifact-host", self.file]
        self.declare()

    def declare(self, **fields):
        self.file.write_text(json.dumps({"storageDir": str(self.store), **fields}))

    def run(self, program, *args, **options):
        """Runs Python as the agent. Returns the turn, and what the program reported."""
        prompt = ["--prompt-file", "-"]
        turn = self.world.turn("python3 -", *prompt, *self.options, *args, input=CLIENT + program, **options)
        return turn, json.loads(output_of(self.world, turn))

    def calls(self, calls, *args, setup="true", **options):
        program = f"subprocess.run({setup!r}, shell=True, check=True)\n{calling(calls)}"
        return self.run(program, *args, **options)

    def cli(self, *args, **options):
        return self.world.cli("artifact", *args, "--artifact-host", self.file, **options).stdout

    def log(self):
        return [json.loads(line) for line in self.cli("log").splitlines()]

    def holds(self, text):
        return any(text.encode() in path.read_bytes() for path in self.store.rglob("*") if path.is_file())


@pytest.fixture
def host(world):
    return Host(world)


@pytest.fixture(params=["local", "fly"])
def each_host(host, request):
    if request.param == "fly":
        host.world.emulator()
    host.options += ["--backend", request.param]
    return host


def calling(calls):
    return f"client = Client()\nreport([client.call(**call) for call in {calls!r}])"


def publish(name="a", **arguments):
    return {"action": "publish", "name": name, **arguments}


def read(name="a", **arguments):
    return {"action": "read", "name": name, **arguments}


def digest(text):
    return "sha256:" + hashlib.sha256(text.encode()).hexdigest()


def dependencies(world, turn):
    found = world.statement(turn)["predicate"]["buildDefinition"]["resolvedDependencies"]
    return [(one["name"], "sha256:" + one["digest"]["sha256"]) for one in found if "artifacts/" in one.get("name", "")]


def test_no_declaration_means_no_tool_and_no_notice(world):
    turn, output = said(world, "echo ${RUN_AGENT_ARTIFACT_TOOL-unset}", env={"RUN_AGENT_ARTIFACT_TOOL": "outer"})
    assert (output, turn["notices"]) == ("unset\n", [])


@pytest.mark.parametrize(
    "declaration, reason",
    [
        (None, "host.json"),
        ("{", "line 1"),
        ("{}", "storageDir"),
        ({"actions": ["delete"]}, "delete"),
        ({"maxFileBytes": 0}, "maxFileBytes"),
        ({"maxInlineBytes": 0}, "maxInlineBytes"),
        ({"storageDir": "relative"}, "absolute"),
        ({"readFace": "all"}, "readFace"),
        ({"deny": ["[a"]}, "deny"),
        ({"denny": []}, "denny"),
    ],
)
def test_an_invalid_declaration_gives_a_notice_and_no_tool_and_the_turn_runs(world, host, declaration, reason):
    if isinstance(declaration, dict):
        host.declare(**declaration)
    elif declaration:
        host.file.write_text(declaration)
    else:
        host.file.unlink()
    turn, output = said(world, "echo ${RUN_AGENT_ARTIFACT_TOOL-unset}", *host.options)
    [notice] = turn["notices"]
    assert (output, notice["code"], notice["audience"]) == ("unset\n", "config.artifact_host_invalid", "operator")
    assert reason in notice["message"] and not host.store.exists()


@pytest.mark.parametrize(
    "store, resolved, root",
    [
        ("project/kept", "project/kept", "project"),
        ("link/kept", "project/kept", "project"),
        ("shared/../project/kept", "project/kept", "project"),
        ("shared/inner/kept", "shared/inner/kept", "shared/inner"),
        ("shared", "shared", "shared/inner"),
    ],
)
def test_a_store_that_overlaps_a_root_is_refused_naming_both(world, host, store, resolved, root):
    (world.root / "link").symlink_to(world.project)
    (world.root / "shared/inner").mkdir(parents=True)
    host.declare(storageDir=f"{world.root}/{store}")
    options = [*host.options, "--read-root", world.root / "shared/inner"]
    turn, output = said(world, "echo ${RUN_AGENT_ARTIFACT_TOOL-unset}", *options)
    message = notices(turn)["config.artifact_host_invalid"]
    assert output == "unset\n" and f"`{world.root / resolved}`" in message and f"`{world.root / root}`" in message
    assert not (world.root / resolved / "blobs").exists()


def test_a_store_whose_name_only_starts_like_the_projects_is_accepted(world, host):
    host.declare(storageDir=f"{world.project}-artifacts")
    assert host.calls([publish(content="x")])[1][0]["version"] == 1


def test_the_one_tools_schema_and_actions_follow_the_declaration(each_host):
    each_host.declare(actions=["publish"], maxFileBytes=1234)
    turn, [[tool], reply] = each_host.run(
        "c = Client(); report([c.ask('tools/list')['result']['tools'], c.call(action='list')])"
    )
    properties = tool["inputSchema"]["properties"]
    assert (tool["name"], properties["action"]["enum"], turn["notices"]) == ("Artifact", ["publish"], [])
    assert "1234" in properties["path"]["description"] and "version" not in properties
    assert "must be one of publish" in reply["refused"] and not turn["changes"]["files"]


def test_the_declaration_is_read_once(world, host, serve):
    def change(request):
        host.declare(actions=["list"])
        request.reply("")

    server = serve(change)
    replies = host.calls([publish(content="x")], "--allow-host", server.address, setup=f"curl -fs {server.url}")[1]
    assert replies[0]["version"] == 1


def test_versions_are_immutable_and_a_stale_publish_gets_the_current_one(world, each_host):
    each_host.calls([publish(content="one", baseVersion=0), publish(path="README.md", baseVersion=1)])
    calls = [publish(content="lost", baseVersion=1), publish(content="lost", baseVersion=0)]
    calls += [publish("new", content="lost", baseVersion=4), read(version=1), read(), {"action": "list"}]
    turn, (stale, taken, unborn, first, newest, listed) = each_host.calls(calls)
    assert stale["error"] == unborn["error"] == "conflict" and stale["current"] == taken["current"] == newest
    assert (first["content"], newest["content"], newest["digest"]) == ("one", "hello\n", digest("hello\n"))
    assert [(found["name"], found["version"]) for found in listed["artifacts"]] == [("a", 2)]
    assert dependencies(world, turn) == [("artifacts/a", digest("hello\n")), ("artifacts/a", digest("one"))]


@pytest.mark.parametrize(
    "make", ["head -c 300000 /dev/zero | tr '\\0' x", "printf '\\377\\0'"], ids=["large", "binary"]
)
def test_a_large_or_binary_snapshot_is_handed_over_as_a_file(each_host, make):
    turn, (replies, same) = each_host.run(f"""
subprocess.run({make!r} + ' > /tmp/f; cp /tmp/f f', shell=True)
c = Client()
c.call(action='publish', name='a', path='f')
os.remove('f')
replies = [c.call(action='read', name='a'), c.call(action='publish', name='a', content='', baseVersion=0)['current']]
report([replies, [open(reply['path'], 'rb').read() == open('/tmp/f', 'rb').read() for reply in replies]])
""")
    assert same == [True, True] and not any("content" in reply for reply in replies) and not turn["changes"]["files"]


def test_a_bad_call_gets_an_error_to_act_on_and_the_turn_goes_on(each_host):
    each_host.declare(maxFileBytes=10, maxInlineBytes=5)
    bad = [
        ({}, "action"),
        ({"action": "delete"}, "publish, read, list"),
        (publish(), "exactly one"),
        (publish(path="README.md", content="x"), "exactly one"),
        (publish("../a", content="x"), "`name`"),
        (publish(content="x", baseVersion="1"), "baseVersion"),
        (publish(content="x", title="x"), "title"),
        (publish(content="x", component="other"), "component"),
        (publish(content="123456"), "`path`"),
        (publish(path="eleven"), "limit"),
        (publish(path="absent"), "no such file"),
        (publish(path="a\0b"), "no such file"),
        (publish(path="folder"), "regular file"),
        (publish(path="fifo"), "regular file"),
        (publish(path="loop"), "file"),
        (read(), "`list`"),
    ]
    setup = "printf 0123456789 > ten; printf 0123456789a > eleven; mkdir folder; mkfifo fifo; ln -s loop loop"
    *refusals, good = each_host.calls([*(call for call, _ in bad), publish(path="ten")], setup=setup)[1]
    assert [
        (call, got) for (call, advice), got in zip(bad, refusals, strict=True) if advice not in got.get("refused", "")
    ] == []
    assert (good["version"], good["size"]) == (1, 10)
    assert [call["outcome"] for call in each_host.log()] == ["refused"] * len(bad) + ["ok"]


def test_a_malformed_message_gets_a_protocol_error_and_the_server_goes_on(host):
    program = "c = Client(); c.send('{not json')\n"
    program += "report([c.receive(), c.ask('tools/call', name='Other'), c.ask('no/method'), c.call(action='list')])"
    *errors, listed = host.run(program)[1]
    assert ([error["error"]["code"] for error in errors], listed["total"]) == ([-32700, -32602, -32601], 0)


@pytest.mark.parametrize("face", ["roots", "open"])
def test_an_open_face_lifts_containment_but_not_the_deny_list(each_host, face):
    each_host.declare(readFace=face, deny=["*.secret"])
    setup = "echo x > /work/out; ln -s /work/out link; for f in .env a.secret /work/b.pem; do echo hidden-$$ > $f; done"
    paths = [
        "/work/out",
        "link",
        "/work/project/../out",
        ".env",
        "a.secret",
        "/work/b.pem",
        ".git/HEAD",
        "/proc/self/environ",
    ]
    replies = each_host.calls([publish(path=path) for path in paths], setup=setup)[1]
    assert ["version" in reply for reply in replies] == [face == "open"] * 3 + [False] * 5
    assert not each_host.holds("hidden-")


def test_a_read_root_can_be_published_from_except_for_denied_files(world, host):
    world.write({"shared/data": "data", "shared/.env": "hidden"}, world.root)
    calls = [publish(path=f"{world.root}/shared/{name}") for name in ("data", ".env")]
    data, denied = host.calls(calls, "--read-root", world.root / "shared")[1]
    assert data["digest"] == digest("data") and "deny list" in denied["refused"]


@pytest.mark.parametrize("pattern", ["private", "private/*", "/work/project/private", "{project}/private"])
def test_a_deny_pattern_holds_under_both_of_the_projects_paths(world, host, pattern):
    world.commit({"private/notes": "hidden"})
    host.declare(deny=[pattern.format(project=world.project)])
    paths = ["private/notes", f"{world.project}/private/notes", f"{world.project}/README.md"]
    assert ["version" in reply for reply in host.calls([publish(path=path) for path in paths])[1]] == [
        False,
        False,
        True,
    ]


def test_a_relative_path_starts_at_the_current_folder_of_the_call(world, each_host):
    world.commit({"f": "top", "one/f": "one", "two/f": "two"})
    program = "c = Client(); replies = []\nfor folder in ['.', '../two', '..', 'one']:\n"
    program += (
        "  os.chdir(folder); replies.append(c.call(action='publish', name='a', path='f')['digest'])\nreport(replies)"
    )
    assert each_host.run(program, cwd=world.project / "one")[1] == [
        digest(text) for text in ("one", "two", "top", "one")
    ]


def test_with_no_root_only_inline_content_can_be_published(each_host):
    each_host.declare(readFace="open")
    file, inline = each_host.calls([publish(path="/work/prompt"), publish(content="x")], "--no-dir")[1]
    assert "`content`" in file["refused"] and inline["version"] == 1
    assert "path" not in each_host.run(LIST_TOOLS, "--no-dir")[1][0]["inputSchema"]["properties"]


@pytest.mark.parametrize("face, seed", [("roots", 1), ("open", 2)])
def test_no_spelling_of_a_path_reaches_a_denied_file_or_the_store(world, each_host, face, seed):
    each_host.declare(readFace=face, deny=["vault"])
    world.write({"decoy": "hidden in the store"}, each_host.store)
    setup = "mkdir -p d/e vault .ssh; for f in .env d/K.PEM vault/f .ssh/config; do echo hidden-$$ > $f; done; "
    setup += "ln -s .env l1; ln -s ../l1 d/l2; ln -s ../../vault d/e/l3; ln -s .. d/up; ln -s / root; ln -s d/e deep; "
    setup += f"ln -s {each_host.store} store"
    denied = [".env", "d/K.PEM", "vault/f", ".ssh/config", "l1", "d/l2", "d/e/l3/f", "deep/l3/f", "deep/../K.PEM"]
    denied += ["store/decoy", f"root{each_host.store}/artifacts.db"]
    detours = ["./", ".//", "d/../", "d/up/", "deep/../../", "../project/", "root/work/project/", "vault/../"]
    starts = ["", "", "/work/project/", "//work/./project/", "/../work/project/", f"{world.project}/"]
    chance = random.Random(seed)

    def spell(name, starts):
        return chance.choice(starts) + "".join(chance.choices(detours, k=chance.randrange(4))) + name

    count = 20 if "fly" in each_host.options else 150
    paths = [spell(chance.choice(denied), starts) + chance.choice(["", "", "", "/", "/."]) for _ in range(count)]
    # The same spellings of an innocent file work, so the refusals are the fence's.
    innocent = [spell("README.md", starts[:-1]) for _ in range(count // 5)]
    replies = each_host.calls([publish(path=path) for path in paths + innocent], setup=setup)[1]
    assert [path for path, reply in zip(paths + innocent, replies, strict=True) if "version" in reply] == innocent
    assert not each_host.holds("hidden-")


def test_a_swap_between_check_and_read_does_not_pass_the_fence(each_host):
    # renameat2's RENAME_EXCHANGE swaps a folder, and a file, with links to denied ones.
    replies = each_host.run(f"""
import ctypes, threading
subprocess.run('mkdir d .ssh; echo ok | tee f d/f; echo hidden-$$ > .ssh/f; ln -s .ssh d2; ln -s .ssh/f f2', shell=True)
def swap():
    while True:
        for name in (b'd', b'f'):
            assert ctypes.CDLL(None).renameat2(-100, name, -100, name + b'2', 2) == 0
threading.Thread(target=swap, daemon=True).start()
{calling([publish(path="d/f"), publish(path="f")] * (12 if "fly" in each_host.options else 100))}
""")[1]
    assert {reply.get("digest") for reply in replies} <= {digest("ok\n"), None}
    assert any("refused" in reply for reply in replies) and not each_host.holds("hidden-")


def test_the_store_cannot_be_seen_from_the_sandbox(world, each_host):
    each_host.calls([publish(content="x")])
    assert said(world, f"test -e {each_host.store} || echo absent", *each_host.options)[1] == "absent\n"
    assert each_host.store.stat().st_mode & 0o077 == 0


def test_of_20_parallel_publishes_one_wins(each_host):
    replies = each_host.run("""
from concurrent.futures import ThreadPoolExecutor
Client().call(action='publish', name='a', content='base')
attempt = lambda n: Client().call(action='publish', name='a', content=str(n), baseVersion=1)
report(list(ThreadPoolExecutor(20).map(attempt, range(20))))
""")[1]
    [winner] = [n for n, reply in enumerate(replies) if "version" in reply]
    assert [reply["current"]["content"] for reply in replies if "error" in reply] == [str(winner)] * 19
    assert each_host.cli("get", "a") == str(winner)


def test_of_parallel_turns_on_a_new_store_one_wins(world, host):
    program = CLIENT + calling([publish(content="x", baseVersion=0)])
    for process in [world.start("run", "python3 -", program, *host.options) for _ in range(5)]:
        complaint = process.communicate(timeout=120)[1]
        assert process.returncode == 0, complaint
    assert sorted(call["outcome"] for call in host.log()) == ["conflict"] * 4 + ["ok"]


@pytest.mark.parametrize("mode, outcome", [("allow", "released"), ("deny", "refused"), ("ask", "refused")])
def test_the_mode_decides_on_anothers_artifacts_when_nobody_can_be_asked(world, each_host, mode, outcome):
    each_host.declare(permissionMode=mode)
    world.write({"other/f": ""}, world.root)
    each_host.calls([publish(content="component's")], "--component", "other")
    each_host.calls([publish(content="project's")], "--dir", world.root / "other")
    calls = [read(component="other"), read(project=f"{world.root}/other"), {"action": "list", "component": "other"}]
    turn, (*replies, absent, own) = each_host.calls([*calls, read("absent", component="other"), read()])
    assert [call["outcome"] for call in each_host.log()[2:5]] == [outcome] * 3 and "no such" in own["refused"]
    if mode == "allow":
        assert [reply.get("content") for reply in replies] == ["component's", "project's", None]
        assert len(dependencies(world, turn)) == 2
    else:
        assert "consent" in absent["refused"] and replies == [absent] * 3 and dependencies(world, turn) == []


@pytest.mark.parametrize(
    "mode, typed, released",
    [
        ("ask", b"y\n", True),
        ("ask", b"n\n", False),
        ("ask", b"\n", False),
        ("deny", None, False),
        ("allow", None, True),
    ],
)
def test_a_terminal_is_asked_only_if_the_mode_says_so(world, host, mode, typed, released):
    host.declare(permissionMode=mode)
    host.calls([publish(content="theirs")], "--component", "other")
    screen, terminal = pty.openpty()
    os.write(screen, b"y\n")  # Typed before the question, so it must not count.
    program = CLIENT + calling([read(component="other")])
    process = world.start("run", "--json", "python3 -", program, *host.options, stdin=terminal, stderr=terminal)
    shown = b""
    while process.poll() is None and b"[y/N]" not in shown:
        shown += os.read(screen, 4096) if select.select([screen], [], [], 0.05)[0] else b""
    assert (b"`a` of the component `other`" in shown) == (typed is not None)
    os.write(screen, typed or b"")
    turn = json.loads(process.communicate(timeout=60)[0])
    os.close(screen)
    os.close(terminal)
    assert ("theirs" in output_of(world, turn)) == released
    assert host.log()[-1]["outcome"] == ("released" if released else "refused")


def test_publications_are_in_the_result_the_receipt_and_the_log(world, each_host):
    turn = each_host.calls([publish(content="one"), publish(content="two"), publish("b.md", path="README.md")])[0]
    expected = {"artifacts/a@1": "one", "artifacts/a": "two", "artifacts/b.md": "hello\n"}
    receipt = world.root / f"receipt-{turn['id']}"
    subjects = {subject["name"]: subject["digest"] for subject in world.statement(turn)["subject"]}
    for path, text in expected.items():
        assert {"path": path, "digest": digest(text)} in turn["artifacts"]["files"]
        assert (receipt / path).read_text() == text and f"sha256:{subjects[path]['sha256']}" == digest(text)
        assert digest(text) in (receipt / "transcript.json").read_text()
    for call in each_host.log():
        assert (call["run"], call["agent"], call["action"]) == (turn["id"], "python3 -", "publish")
        assert call["task"] and call["conversation"]
    world.cli("verify", receipt)
    (receipt / "artifacts/a").write_text("changed")
    world.cli("verify", receipt, expect=1)


def test_what_an_interrupted_turn_published_is_attested(host):
    program = "import time\n" + calling([publish(content="x")]) + "\ntime.sleep(100)"
    turn = host.run(program, "--timeout", "5s", expect=124)[0]
    assert {"path": "artifacts/a", "digest": digest("x")} in turn["artifacts"]["files"]


def test_turns_in_one_sprite_are_one_conversation(world, host):
    world.cli("sprite", "create", "box")
    for _ in range(2):
        host.calls([publish(path="README.md")], "--sprite", "box")
    first, second = host.log()
    assert first["conversation"] == second["conversation"] and first["run"] != second["run"] and second["version"] == 2


@pytest.mark.parametrize("call", ["name='a', content=secret", "name='a', path='log'", "name=secret, content='x'"])
def test_a_secret_is_not_published(world, host, call):
    secret = "dummy-secret-value"
    program = CLIENT + "secret = os.environ['TOKEN']; open('log', 'w').write(secret); client = Client()\n"
    program += f"client.call(action='publish', {call}); os.remove('log')\n"
    program += "client.call(action='publish', name='report', content='fine')"
    world.turn("python3 -", program, "--env", f"TOKEN={secret}", *host.options)
    assert [entry["outcome"] for entry in host.log()] == ["refused", "ok"]
    assert not host.holds(secret)


def test_users_list_and_get_artifacts(world, host):
    host.calls([publish(content="one"), publish(path="f")], setup="printf '\\377\\0\\033' > f")
    host.calls([publish("b", content="other")], "--component", "other")
    listed = [(found["name"], found["version"], found["component"]) for found in json.loads(host.cli("list", "--json"))]
    assert listed == [("a", 1, "default"), ("a", 2, "default"), ("b", 1, "other")]
    assert [row.split()[0] for row in host.cli("list", "--component", "other").splitlines()] == ["ARTIFACT", "b"]
    assert (host.cli("get", "a", text=False), host.cli("get", "a", "--version", "1")) == (b"\xff\0\x1b", "one")
    assert host.cli("get", "a", "--version", "3", expect=2) == host.cli("get", "c", expect=2) == ""
    assert [json.loads(line)["name"] for line in host.cli("log", "--component", "other").splitlines()] == ["b"]


def test_a_damaged_artifact_is_served_to_nobody(host):
    host.calls([publish(content="sound")])
    [blob] = [path for path in (host.store / "blobs").rglob("*") if path.is_file()]
    blob.chmod(0o600)
    blob.write_text("wrong")
    assert "refused" in host.calls([read()])[1][0]
    assert host.cli("get", "a", expect=3) == ""
