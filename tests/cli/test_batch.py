"""`batch`: many requests in one process."""

import hashlib
import json
import os
import pty
import random
import signal
from contextlib import suppress

import pytest
from support.fly import Api, sleepers, wait_until

EVERY_BACKEND = pytest.mark.parametrize("backend", ["local", "fake", "fly"], indirect=True)
REAL_BACKENDS = pytest.mark.parametrize("backend", ["local", "fly"], indirect=True)


@pytest.fixture
def backend(world, request):
    if request.param == "fly":
        world.emulator()
    return ("--backend", request.param)


@pytest.fixture
def forever():
    return random.randrange(10**8, 10**9)


def line(agent="true", prompt="p", sprite=None, **rest):
    workspace = {"spriteName": sprite} if sprite else {}
    return json.dumps({"agent": agent, "task": {"prompt": prompt}, "workspace": workspace, **rest}, ensure_ascii=False)


def write(world, lines):
    """The file lies outside the project."""
    path = world.root / "requests.jsonl"
    path.write_text("".join(f"{text}\n" for text in lines))
    return path


def by_line(stdout):
    results = [json.loads(text) for text in stdout.splitlines()]
    numbered = {result["line"]: result for result in results}
    assert len(numbered) == len(results)
    return dict(sorted(numbered.items()))


def batch(world, lines, *args, **options):
    return by_line(world.cli("batch", write(world, lines), *args, **options).stdout)


def statuses(results):
    return {number: result["turn"]["status"] if "turn" in result else "error" for number, result in results.items()}


def history(world):
    return {turn["id"] for turn in json.loads(world.cli("list", "--all", "--json").stdout)}


def interrupt(process, how=signal.SIGINT):
    process.send_signal(how)
    stdout, stderr = process.communicate(timeout=120)
    assert process.returncode == 130, stderr.decode()
    assert b"--resume" in stderr
    return by_line(stdout)


@EVERY_BACKEND
def test_each_result_names_its_line_and_is_what_run_gives(world, backend):
    lines = [line("cat | tee /work/output", f"prompt {number}", sourceRef=f"ref{number}") for number in range(1, 7)]
    results = batch(world, lines, "-j", "3", *backend)
    assert [result["provenance"]["sourceRef"][:4] for result in results.values()] == [f"ref{n}" for n in range(1, 7)]
    assert history(world) == {result["id"] for result in results.values()}
    alone = json.loads(world.cli("run", "--json", "--input", "-", *backend, input=lines[4]).stdout)
    assert set(results[5]) == {*alone, "line", "resumed"}
    assert (results[5]["provenance"], results[5]["artifacts"]) == (alone["provenance"], alone["artifacts"])


@EVERY_BACKEND
@pytest.mark.parametrize("source", ["file", "stdin"])
def test_bom_crlf_and_blank_lines_keep_the_files_line_numbers(world, backend, source):
    text = "\ufeff" + "\r\n".join([line(), "", " \t", line(prompt="a\u2028b\u0085c"), "", line()])
    path = world.root / "requests.jsonl"
    path.write_bytes(text.encode())
    ran = world.cli("batch", path if source == "file" else "-", *backend, input=text if source == "stdin" else None)
    assert statuses(by_line(ran.stdout)) == dict.fromkeys([1, 4, 6], "completed")


def test_file_with_no_requests_succeeds_with_no_results(world):
    assert batch(world, ["", " "]) == {}


@EVERY_BACKEND
def test_every_bad_line_is_reported_and_nothing_starts(world, backend):
    bad = {
        3: ("{not json", ""),
        4: (json.dumps({"task": {"prompt": "p"}, "workspace": {}}), "agent"),
        5: (line(colour="red"), "colour"),
        6: (line(sprite="Not A Name"), "spriteName"),
        7: (line(sprite="absent"), "absent"),
        8: ("[]", ""),
        9: (line() + line(), ""),
        10: (line("claud"), "claude"),
    }
    path = write(world, [line(), "", *(text for text, _ in bad.values()), line()])
    ran = world.cli("batch", path, *backend, expect=2)
    errors = [text for text in ran.stderr.splitlines() if text.startswith("error:")]
    for error, (number, (_, word)) in zip(errors, bad.items(), strict=True):
        assert error.startswith(f"error: line {number}: ") and word in error
    assert (ran.stdout, history(world)) == ("", set())


def test_line_that_is_not_utf8_is_reported_by_number(world):
    path = world.root / "requests.jsonl"
    path.write_bytes(f"{line()}\n{line(prompt='café')}\n".encode("latin-1"))
    assert "line 2" in world.cli("batch", path, expect=2).stderr


@pytest.mark.parametrize(
    ("args", "word"),
    [
        (["-j", "0"], "jobs"),
        (["-j", "1000000"], "jobs"),
        (["--dir", "absent"], "absent"),
        (["--allow-host", "not a host"], "not a host"),
        (["--read-root", "absent"], "absent"),
        (["--check", "true"], "project"),
        (["--backend", "fly", "--key-in-sprite", "--max-tokens", "9"], "--max-tokens"),
    ],
)
def test_bad_option_starts_nothing(world, args, word):
    world.emulator()
    ran = world.cli("batch", write(world, [line(), line()]), *args, expect=2)
    assert word in ran.stderr
    assert (ran.stdout, history(world)) == ("", set())


def test_missing_file_is_named(world):
    assert "absent.jsonl" in world.cli("batch", "absent.jsonl", expect=2).stderr


@REAL_BACKENDS
def test_failed_turn_does_not_stop_the_others(world, backend):
    results = batch(world, [line("exit 7"), line("kill -KILL $$"), line()], "-j", "1", *backend, expect=1)
    assert statuses(results) == {1: "failed", 2: "failed", 3: "completed"}
    assert [result["turn"]["exitCode"] for result in results.values()] == [7, 137, 0]


@REAL_BACKENDS
def test_timeout_is_for_each_turn(world, backend, forever):
    results = batch(world, [line(f"sleep {forever}"), line()], "-j", "1", "--timeout", "4s", *backend, expect=124)
    assert statuses(results) == {1: "interrupted", 2: "completed"}


@REAL_BACKENDS
def test_turn_that_cannot_start_gives_an_error_line_and_the_rest_run(world, backend, forever):
    world.cli("sprite", *backend, "create", "box")
    world.start("run", f"sleep {forever}", "--sprite", "box", *backend)
    wait_until(lambda: sleepers(forever))
    results = batch(world, [line(sprite="box"), line()], "-j", "1", *backend, expect=3)
    assert statuses(results) == {1: "error", 2: "completed"}
    assert "box" in results[1]["error"]["message"]


@REAL_BACKENDS
def test_each_turn_gets_its_own_copy_of_the_project_and_the_options(world, backend):
    lines = [line(f'ls; echo "$WORD" >{name}; ls >/work/output', name) for name in ("a", "b", "bad")]
    args = ("--dir", ".", "--env", "WORD=hi", "--check", "test ! -e bad", "--component", "many")
    results = batch(world, lines, *args, *backend, expect=1)
    for result, name in zip(results.values(), ("a", "b", "bad"), strict=True):
        listing = hashlib.sha256(f"README.md\n{name}\n".encode()).hexdigest()
        assert result["artifacts"]["files"] == [{"path": "/work/output", "digest": f"sha256:{listing}"}]
        assert (result["check"]["exitCode"], result["attestationRef"][:5]) == (int(name == "bad"), "many/")
    assert world.git("status", "--porcelain") == ""
    world.cli("apply", results[2]["id"])
    assert (world.git("status", "--porcelain"), (world.project / "b").read_text()) == ("?? b\n", "hi\n")


def test_there_is_no_project_unless_one_is_given(world):
    assert statuses(batch(world, [line("test ! -e /work/project/README.md")])) == {1: "completed"}


@REAL_BACKENDS
def test_requests_for_one_sprite_run_in_order(world, backend):
    world.cli("sprite", *backend, "create", "box")
    batch(world, [line("cat >>/work/log", str(number), "box") for number in range(6)], "-j", "6", *backend)
    assert world.cli("sprite", *backend, "exec", "box", "--", "cat", "/work/log").stdout == "012345"


def test_many_turns_on_fly_leave_no_sprite(world):
    api = Api(world.emulator("--misbehave", "lossy", "--misbehave", "f2", "--misbehave", "f11"))
    results = batch(world, [line("cat; echo x >new")] * 16, "-j", "8", "--dir", ".", "--backend", "fly")
    assert (len(results), len({result["attestationRef"] for result in results.values()})) == (16, 1)
    assert api.names() == []


@REAL_BACKENDS
@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGTERM], ids=lambda how: how.name)
def test_signal_interrupts_and_attests_the_running_turns_and_starts_no_more(world, backend, forever, how):
    path = write(world, [line(f"echo half >>README.md; sleep {forever}")] * 5)
    process = world.start("batch", path, "-j", "3", "--dir", ".", *backend)
    wait_until(lambda: sleepers(forever) >= 3)
    results = interrupt(process, how)
    assert statuses(results) == dict.fromkeys([1, 2, 3], "interrupted")
    assert (sleepers(forever), len(history(world))) == (0, 3)
    for result in results.values():
        assert "+half" in world.cli("diff", result["id"]).stdout
        world.cli("verify", result["id"], "--allow-failed")


def test_result_is_printed_as_soon_as_its_turn_ends(world, forever):
    process = world.start("batch", write(world, [line(f"sleep {forever}"), line()]), "--timeout", "60s")
    assert json.loads(process.stdout.readline())["line"] == 2


def test_progress_goes_to_stderr_with_no_escapes(world):
    ran = world.cli("batch", write(world, [line(), line("exit 1")]), "-j", "1", expect=1)
    first, second, total = ran.stderr.splitlines()
    assert first.startswith("[1/2] line 1: ") and second.startswith("[2/2] line 2: ")
    assert total == "2 of 2 done, 1 without success"
    assert "\x1b" not in ran.stderr


def test_terminal_shows_running_totals(world):
    screen, terminal = pty.openpty()
    ran = world.cli("batch", write(world, [line(), line()]), "-j", "1", stderr=terminal)
    os.close(terminal)
    shown = b""
    with suppress(OSError):
        while data := os.read(screen, 4096):
            shown += data
    os.close(screen)
    assert b"1 of 2 done, 1 running" in shown
    assert list(by_line(ran.stdout)) == [1, 2]


def test_closed_stdout_stops_the_batch(world):
    reader, writer = os.pipe()
    os.close(reader)
    ran = world.cli("batch", write(world, [line()] * 20), "-j", "1", stdout=writer, expect=None)
    os.close(writer)
    assert ran.returncode == 3 and "Cannot write the results to stdout" in ran.stderr
    assert len(history(world)) == 1


@pytest.mark.parametrize("path", ["absent", "README.md"])
def test_a_path_that_cannot_be_lent_starts_nothing(world, path):
    assert path in world.cli("batch", write(world, [line()]), "--dir", ".", "--lend", path, expect=2).stderr
    assert not history(world)


def test_resume_goes_by_where_a_path_leads_and_says_when_it_finds_no_run(world):
    def resume(root, cwd):
        ran = world.cli("batch", write(world, [line()]), "--resume", "--read-root", root, cwd=cwd)
        assert json.loads(ran.stdout)["resumed"] == ("every line runs" not in ran.stderr)
        return json.loads(ran.stdout)["resumed"]

    world.write({"a/data/file": "", "b/data/file": ""}, world.root)
    assert not resume("data", world.root / "a")
    assert not resume("data", world.root / "b")
    assert resume("../a/data", world.root / "b")


@EVERY_BACKEND
def test_resume_prints_finished_turns_again_wherever_they_moved_and_runs_the_rest(world, backend):
    same, other = line(prompt="same"), line(prompt="other")
    first = batch(world, [same, same, other], *backend)
    second = batch(world, [line(prompt="new"), other, same, same, same], "--resume", *backend)
    assert [result["resumed"] for result in second.values()] == [False, True, True, True, False]
    for now, before in (2, 3), (3, 1), (4, 2):
        assert second[now] == {**first[before], "line": now, "resumed": True}
    assert len(history(world)) == 5


def test_rerun_without_resume_runs_everything_and_is_what_resume_goes_on_from(world):
    first, second = batch(world, [line()], "--resume"), batch(world, [line()])
    assert first[1]["id"] != second[1]["id"]
    assert batch(world, [line()], "--resume")[1]["id"] == second[1]["id"]


def test_resume_keeps_a_failed_turn_and_its_exit_code(world):
    first = batch(world, [line("exit 1")], expect=1)
    assert batch(world, [line("exit 1")], "--resume", expect=1) == {1: {**first[1], "resumed": True}}


@pytest.mark.parametrize(
    "change", ["--backend=fake", "--check=true", "--model=other", "--system-prompt=other", "--env=WORD=other"]
)
def test_resume_does_not_pass_off_a_turn_that_was_asked_differently(world, change):
    batch(world, [line()], "--dir", ".")
    assert not batch(world, [line()], "--dir", ".", "--resume", change)[1]["resumed"]


@REAL_BACKENDS
@pytest.mark.parametrize("how", ["ctrl-c", "kill"])
def test_resume_runs_only_the_unfinished_turns_and_on_a_restored_sprite(world, backend, forever, how):
    """The length of the wait is a secret, so it is no part of what was asked."""
    world.cli("sprite", *backend, "create", "box", "--no-dir")
    lines = [
        line(f"cat >>/work/log; {wait}", word, "box") for word, wait in zip("abc", ["", "sleep $T", ""], strict=True)
    ]
    process = world.start("batch", write(world, lines), "--env", "T", *backend, env={"T": str(forever)})
    wait_until(lambda: sleepers(forever))
    if how == "kill":
        process.kill()
        before = by_line(process.communicate()[0])
    else:
        before = interrupt(process)
    after = batch(world, lines, "--env", "T", "--resume", *backend, env={"T": "0"})
    assert statuses(after) == dict.fromkeys([1, 2, 3], "completed")
    assert [result["resumed"] for result in after.values()] == [True, False, False]
    assert after[1]["id"] == before[1]["id"]
    assert world.cli("sprite", *backend, "exec", "box", "--", "cat", "/work/log").stdout == "abc"
    assert sleepers(forever) == 0


def test_a_blank_model_is_refused(world):
    assert "`model`" in world.cli("batch", write(world, [line(model="")]), expect=2).stderr


def test_a_line_can_set_the_model(world):
    path = write(world, [line(model="own"), line()])
    results = by_line(world.cli("batch", path, "--backend", "fake", "--model", "usual").stdout)
    asked = [world.statement(results[n])["predicate"]["buildDefinition"]["externalParameters"] for n in (1, 2)]
    assert [parameters["model"] for parameters in asked] == ["own", "usual"]


def test_the_config_files_provider_is_passed_over_for_an_agent_with_its_own_as_by_run(world):
    world.write({".config/run-agent/config.toml": 'provider = "openai"\n'}, world.home)
    # On the fake, an agent never reports success. A request that is refused would exit 2.
    world.cli("run", "claude", "p", "--backend", "fake", expect=1)
    world.cli("batch", write(world, [line("claude")]), "--backend", "fake", expect=1)
