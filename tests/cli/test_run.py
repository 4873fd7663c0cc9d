"""`run`, `list`, `show` and `diff`."""

import base64
import hashlib
import json
import signal

import pytest
from support.observe import changed, files_in, in_sprite, listed, notices, printed, sprites, start_until_ready

MIB = 1 << 20
PNG = b"\x89PNG\r\n\x1a\n"


def request(prompt="hi", images=None, **fields):
    return json.dumps({"agent": "true", "task": {"prompt": prompt, "images": images}, **fields})


def image(size=8, **fields):
    return {"data": base64.b64encode(PNG.ljust(size, b"\0")).decode(), "media_type": "image/png", **fields}


def refusal(world, *args, **options):
    result = world.cli("run", "--json", *args, expect=2, **options)
    error = json.loads(result.stdout)["error"]
    assert (error["kind"], listed(world, "--all"), sprites(world)) == ("usage", [], [])
    assert error["message"] in result.stderr and (error["hint"] or "") in result.stderr
    return result.stderr


def test_a_turn_leaves_a_patch_and_does_not_touch_the_project(world):
    before = files_in(world.project, leave_out=())
    result = world.cli("run", "echo working; echo bye >README.md; echo new >new.txt")
    [turn] = listed(world)
    assert "2 files changed, +2 -1" in result.stdout
    assert "working" in result.stderr and "working" not in result.stdout
    assert f"run-agent diff {turn['id']}" in result.stderr
    assert "-hello\n+bye\n" in world.cli("diff").stdout
    assert files_in(world.project, leave_out=()) == before
    assert sprites(world) == []


def test_json_is_chants_result_and_show_repeats_it(world):
    turn = world.turn("cat >/work/output; rm README.md", "the prompt", "--source-ref", "git:abc", "--component", "docs")
    digest = "sha256:" + hashlib.sha256(b"the prompt").hexdigest()
    transcript = turn["attestationRef"].removeprefix("docs/run-agent@")
    assert (turn["turn"]["status"], turn["turn"]["exitCode"]) == ("completed", 0)
    assert turn["artifacts"] == {
        "files": [{"path": "/work/output", "digest": digest}],
        "diff": world.cli("diff").stdout,
    }
    assert turn["provenance"] == {"sourceRef": f"git:abc@{transcript}", "artifactDigest": digest}
    assert changed(turn) == {"README.md": "deleted"}
    assert json.loads(world.cli("show", "--json").stdout) == turn


def test_the_same_turn_has_the_same_digest(world):
    first, again, other = (world.turn("cat >answer", prompt)["attestationRef"] for prompt in ("a", "a", "b"))
    assert first == again != other


def test_json_leaves_out_a_patch_above_one_mebibyte(world):
    assert "diff" not in world.turn("seq 300000 >big")["artifacts"]
    assert world.cli("diff").stdout.endswith("+300000\n")


@pytest.mark.parametrize(
    ("ending", "code"), [("exit 7", 7), ("exit 124", 124), ("no-such-program", 127), ("kill -9 $$", 137)]
)
def test_a_failed_turn_exits_1_and_keeps_its_work(world, ending, code):
    turn = world.turn(f"echo half >work; {ending}", expect=1)
    assert (turn["turn"]["status"], turn["turn"]["exitCode"]) == ("failed", code)
    assert changed(turn) == {"work": "added"}
    assert in_sprite(world, turn["spriteId"], "cat work") == "half\n"


@pytest.mark.parametrize(("check", "code", "expect"), [("test -f made", 0, 0), ("exit 5", 5, 1)])
def test_the_check_decides_the_exit_code_and_adds_nothing_to_the_patch(world, check, code, expect):
    turn = world.turn("touch made", "--check", f"touch by-check; {check}", expect=expect)
    assert (turn["turn"]["status"], turn["check"]["exitCode"]) == ("completed", code)
    assert changed(turn) == {"made": "added"}


@pytest.mark.parametrize("prefix", ["", "trap '' TERM INT;"], ids=["willing", "stubborn"])
def test_a_deadline_interrupts_and_keeps_the_partial_patch(world, prefix):
    turn = world.turn(f"{prefix} echo half >work; sleep 300", "--timeout", "1s", expect=124)
    assert (turn["turn"]["status"], changed(turn)) == ("interrupted", {"work": "added"})
    assert "Authentic" in world.cli("verify", turn["id"], expect=1).stdout


@pytest.mark.parametrize("sent", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP], ids=lambda sent: sent.name)
def test_a_signal_interrupts_and_keeps_the_partial_patch(world, sent):
    process = start_until_ready(world, "echo half >work; echo ready; sleep 300")
    process.send_signal(sent)
    turn = json.loads(process.communicate(timeout=60)[0])
    assert (process.returncode, turn["turn"]["status"], changed(turn)) == (130, "interrupted", {"work": "added"})
    assert "Authentic" in world.cli("verify", turn["id"], expect=1).stdout


@pytest.mark.parametrize("source", ["request.json", "-"])
def test_input_has_no_project_unless_dir_is_given(world, source):
    text = request(agent="cat /work/prompt >/work/output; ls README.md", sourceRef="ticket")
    world.write({"request.json": text})
    bare = world.turn("--input", source, input=text, expect=1)
    assert bare["changes"] is None
    assert bare["provenance"]["sourceRef"].startswith("ticket@sha256:")
    assert bare["provenance"]["artifactDigest"] == "sha256:" + hashlib.sha256(b"hi").hexdigest()
    assert changed(world.turn("--input", source, "--dir", ".", input=text)) == {}


def test_a_base_image_that_the_backend_cannot_give_is_reported(world):
    turn = world.turn("--input", "-", input=request(workspace={"image": "ubuntu"}))
    assert "backend.image_unsupported" in notices(turn)


def test_a_prompt_can_come_from_stdin(world):
    assert printed(world, "cat", "--prompt-file", "-", input="é\r\nno newline") == "é\r\nno newline"


BAD_REQUESTS = {
    "malformed": ('{"agent": ', "line 1"),
    "trailing text": (request() + " x", "line 1"),
    "not an object": ("7", "input"),
    "a list": ('["true", ["hi", null], null, null]', "input"),
    "no task": ('{"agent": "true"}', "task"),
    "repeated key": ('{"agent": "true", "agent": "false", "task": {"prompt": ""}}', "agent"),
    "unknown key": (request(colour="red"), "colour"),
    "unknown inner key": (request(workspace={"sprite": "dev"}), "workspace"),
    "wrong type": (request(prompt=7), "task.prompt"),
    "empty agent": (request(agent=" "), "agent"),
    "NUL in the agent": (request(agent="true\0"), "agent"),
    "empty prompt": (request(" \n", agent="claude"), "task.prompt"),
    "bad base64": (request(images=[image(), image(data="%%%")]), "task.images[1].data"),
    "wrong media type": (request(images=[image(media_type="text/plain")]), "task.images[0].media_type"),
    "untrue media type": (request(images=[image(media_type="image/gif")], agent="claude"), "task.images[0].media_type"),
    "invalid sprite": (request(workspace={"spriteName": "../up"}), "workspace.spriteName"),
    "unknown sprite": (request(workspace={"spriteName": "ghost"}), "ghost"),
}


@pytest.mark.parametrize("case", BAD_REQUESTS)
def test_a_bad_request_names_its_field_and_starts_nothing(world, case):
    text, field = BAD_REQUESTS[case]
    assert field in refusal(world, "--input", "-", input=text)


@pytest.mark.parametrize(
    ("args", "named"),
    [
        (["--timeout", "soon"], "timeout"),
        (["--timeout", "0s"], "timeout"),
        (["--dir", "absent"], "dir"),
        (["--dir", "README.md"], "dir"),
        (["--prompt-file", "absent"], "prompt-file"),
        (["--prompt-file", "latin-1"], "prompt-file"),
        (["--image", "README.md"], "image"),
        (["--env", "1A=b"], "env"),
        (["--env", "UNSET"], "UNSET"),
        (["--lend", ".."], "lend"),
        (["--read-root", "absent"], "read-root"),
        (["--no-dir", "--check", "true"], "check"),
        (["--sprite", "a/b"], "sprite"),
        (["--sprite", ""], "sprite"),
        (["--tmp-size", "0"], "tmp-size"),
        (["--memory", "512"], "at least 1M"),
        (["-"], "--prompt-file -"),
        (["--max-processes", "0"], "max-processes"),
        (["--jsno"], "--jsno"),
    ],
    ids=lambda value: " ".join(value) if isinstance(value, list) else "",
)
def test_a_bad_flag_is_named_and_starts_nothing(world, args, named):
    world.write({"latin-1": b"caf\xe9"})
    assert named in refusal(world, "true", *args)


PAST_LIMITS = {
    "task.prompt": lambda: request("x" * (8 * MIB + 1)),
    "task.images[0].data": lambda: request(images=[image(10 * MIB + 1)]),
    "task.images`: there are more than 20": lambda: request(images=[image()] * 21),
    "task.images`: it is larger": lambda: request(images=[image(9 * MIB)] * 4),
    "agent": lambda: request(agent=": " + "x" * (100 << 10)),
    "sourceRef": lambda: request(sourceRef="x" * 1025),
    "input": lambda: request() + " " * (64 * MIB),
}


@pytest.mark.parametrize("field", PAST_LIMITS)
def test_a_request_past_a_limit_is_refused(world, field):
    assert field in refusal(world, "--input", "-", input=PAST_LIMITS[field]())


@pytest.mark.parametrize(("flag", "limit"), [("prompt-file", 8 * MIB), ("image", 10 * MIB)])
def test_a_file_is_taken_up_to_its_limit(world, flag, limit):
    file = world.root / "large"
    file.write_bytes((PNG if flag == "image" else b"").ljust(limit + 1, b"x"))
    assert flag in refusal(world, "true", f"--{flag}", file)
    file.write_bytes(file.read_bytes()[:-1])
    assert world.turn("true", f"--{flag}", file)["turn"]["status"] == "completed"


def test_a_mistyped_flag_is_named_whatever_comes_before_it(world):
    said = world.cli("run", "--json", "true", "--memory", "100M", "--disk-sise", "50M", expect=2).stderr
    assert "'--disk-sise'" in said


@pytest.mark.parametrize(("typed", "meant"), [("cluade", "claude"), ("Claude", "claude"), ("gemni", "gemini")])
def test_a_mistyped_agent_gets_a_suggestion(world, typed, meant):
    assert f"Did you mean `{meant}`?" in refusal(world, typed, "hi")


def test_a_missing_cli_and_a_missing_key_say_how_to_fix_them(world):
    path = {"PATH": str(world.home / "bin")}
    assert "npm install -g @anthropic-ai/claude-code" in refusal(world, "claude", "hi", env=path)
    world.write({"bin/claude": "#!/bin/sh\n"}, world.home)
    (world.home / "bin/claude").chmod(0o755)
    message = refusal(world, "claude", "hi", env=path)
    assert "ANTHROPIC_API_KEY" in message and "claude setup-token" in message


def test_history_is_by_project_and_newest_first(world):
    other = world.root / "other"
    world.write({"a": ""}, other)
    world.write({"sub/b": ""})
    first, second = (world.turn(f"touch {name}", f"make {name}")["id"] for name in ("one", "two"))
    elsewhere = world.turn("touch three", cwd=other)["id"]
    assert [turn["id"] for turn in listed(world, cwd=world.project / "sub")] == [second, first]
    assert [turn["id"] for turn in listed(world, "--all", "-n", "2")] == [elsewhere, second]
    assert [line.split()[0] for line in world.cli("list").stdout.splitlines()] == ["TURN", second, first]
    assert "b/two" in world.cli("diff").stdout
    assert "b/one" in world.cli("diff", first[:8], cwd=other).stdout
    assert "make one" in world.cli("show", first[:8]).stdout


@pytest.mark.parametrize("command", ["show", "diff"])
def test_a_turn_that_does_not_exist_is_bad_input(world, command):
    assert "no turn" in world.cli(command, expect=2).stderr
    world.turn("true")
    for name in ("nothing", "%", "_", "*", ""):
        assert world.cli(command, name, expect=2).stdout == ""


def test_an_ambiguous_prefix_is_refused(world):
    seen = set()
    while (first := world.turn("true", "--no-dir")["id"][0]) not in seen:
        seen.add(first)
    assert "More than one" in world.cli("show", first, expect=2).stderr


def test_an_agent_cannot_send_escape_codes_to_the_terminal(world):
    result = world.cli("run", r"printf '\033]0;title\007'; touch $(printf 'a\033c')", "\x1b[2J")
    assert "\x1b" not in result.stdout + result.stderr + world.cli("show").stdout + world.cli("list").stdout


def test_a_reader_that_leaves_early_causes_no_complaint(world):
    world.turn("seq 100000 >big")
    result = world.call(["sh", "-c", '"$0" diff | head -1', world.binary])
    assert (result.stdout, result.stderr) == ("diff --git a/big b/big\n", "")


def test_several_processes_share_a_new_store(world):
    processes = [world.start("run", "--json", f"echo {n} >file-{n}") for n in range(8)]
    outputs = [process.communicate(timeout=120) for process in processes]
    assert [process.returncode for process in processes] == [0] * 8, outputs
    turns = [json.loads(stdout) for stdout, _ in outputs]
    assert [changed(turn) for turn in turns] == [{f"file-{n}": "added"} for n in range(8)]
    assert {turn["id"] for turn in listed(world)} == {turn["id"] for turn in turns}
    for turn in turns:
        world.cli("verify", turn["id"])


@pytest.mark.parametrize("existing", [False, True], ids=["new", "made by the user"])
def test_the_store_is_private_whatever_the_umask(each_user, existing):
    if existing:
        each_user.call(["mkdir", "-m", "755", each_user.store])
    each_user.turn("touch a", umask=0)
    holding_data = [path for path in each_user.store.iterdir() if path.stat().st_size]
    assert each_user.store / "signing-key.pem" in holding_data
    assert [path for path in holding_data if path.stat().st_mode & 0o077] == []
    assert each_user.store.stat().st_mode & 0o777 == (0o755 if existing else 0o700)


def test_the_store_is_in_the_xdg_data_folder_by_default(world):
    del world.env["RUN_AGENT_HOME"]
    turn = world.turn("true")
    moved = {"XDG_DATA_HOME": str(world.home / ".local/share"), "HOME": str(world.root / "elsewhere")}
    assert [found["id"] for found in listed(world, env=moved)] == [turn["id"]]


def test_a_store_that_cannot_be_made_is_the_machines_failure(world):
    world.store.write_text("a file")
    assert str(world.store) in world.cli("run", "true", expect=3).stderr


@pytest.mark.parametrize(
    "args", [["--chek", "make", "prompt"], ["--chek=make", "prompt"], ["prompt", "--chek", "make"]]
)
def test_an_unknown_flag_is_not_taken_for_the_prompt(world, args):
    message = refusal(world, "true", *args)
    assert "'--chek'" in message and "'--check'" in message


def test_list_shows_turns_with_no_project_only_outside_one(world):
    own, other = world.turn("true")["id"], world.turn("true", "--no-dir")["id"]
    for args, cwd, expected in [([], world.project, [own]), ([], world.home, [other]), (["--all"], None, [other, own])]:
        assert [turn["id"] for turn in listed(world, *args, cwd=cwd)] == expected


def test_diff_shows_latin_1_as_text_and_stat_counts_as_git_does(world):
    world.commit({"app.properties": b"caf\xe9=1\n", "gone": "1\n2\n"})
    world.turn(r"echo visible=2 >>app.properties; rm gone; printf '\0' >data")
    assert b" caf\xe9=1\n+visible=2\n" in world.cli("diff", text=False).stdout
    assert [line.split() for line in world.cli("diff", "--stat").stdout.splitlines()[:3]] == [
        ["modified", "app.properties", "|", "+1", "-0"],
        ["added", "data", "|", "binary"],
        ["deleted", "gone", "|", "+0", "-2"],
    ]
