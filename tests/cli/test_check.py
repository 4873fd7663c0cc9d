"""`--check` judges exactly the result tree, in a sandbox that the agent never had."""

import json
import signal

import pytest
from support.evidence import contents, export, sha256, verify, wait_for_line


@pytest.mark.parametrize("code", [0, 3])
def test_the_command_exit_code_and_output_are_attested(each_user, code):
    world, check = each_user, f"cat README.md; echo err >&2; exit {code}"
    turn = world.turn("echo new >README.md", "--check", check, expect=min(code, 1))
    assert (turn["turn"]["status"], turn["check"]["exitCode"]) == ("completed", code)
    assert world.observed(turn, "check") == {
        "command": check,
        "exitCode": code,
        "stdoutDigest": "sha256:" + sha256("new\n"),
        "stderrDigest": "sha256:" + sha256("err\n"),
        "interrupted": None,
    }
    assert verify(world, "--require-check", check) == (("rejected", {"check"}) if code else ("passed", set()))
    assert json.loads(world.cli("sprite", "list", "--json").stdout) == []


def test_the_check_sees_exactly_the_result_tree(world):
    world.commit({".gitignore": "*.log\n", "gone": "", "run.sh": ""})
    agent = "rm gone; chmod +x run.sh; ln -s run.sh link; touch new built.log; mkdir empty; mkfifo pipe"
    listing = "find . -mindepth 1 -name .git -prune -o -printf '%P %y %m\\n' | sort"
    turn = world.turn(agent, "--check", listing)
    expected = ".gitignore f 644\nREADME.md f 644\nlink l 777\nnew f 644\nrun.sh f 755\n"
    assert world.observed(turn, "check")["stdoutDigest"] == f"sha256:{sha256(expected)}"


@pytest.mark.parametrize("sprite", [[], ["--sprite", "box"]], ids=["fresh", "reused"])
def test_nothing_that_the_agent_left_outside_the_tree_is_there(world, sprite):
    world.commit({".gitignore": "node_modules\n*.log\n"})
    world.write({"node_modules/dep.js": "original\n"})
    if sprite:
        world.cli("sprite", "create", "box")
    places = "$HOME/left /tmp/left /dev/shm/left /work/left /work/output .git/left left.log node_modules/left"
    agent = f"set -e; touch {places}; echo patched >node_modules/dep.js; git config left.key 1"
    check = f"! ls -d {places} 2>/dev/null | grep . && grep original node_modules/dep.js && ! git config left.key"
    # The second time, the agent's folder is a warm copy that the check could be given.
    for _ in range(2):
        assert world.turn(agent, "--check", check, *sprite)["check"]["exitCode"] == 0


def test_the_check_writes_nothing_that_lasts(world):
    before = contents(world.project)
    check = "test ! -e litter && touch litter && echo check | tee README.md /work/output"
    for _ in range(2):
        turn = world.turn("test ! -e litter && echo agent | tee README.md /work/output", "--check", check)
        assert [file["path"] for file in turn["changes"]["files"]] == ["README.md"]
        assert "+agent" in turn["artifacts"]["diff"]
    assert (export(world) / "output").read_text() == "agent\n"
    assert contents(world.project) == before


def test_the_check_has_no_model_gateway(world):
    requests = world.model([{"text": "Done."}])
    call = """curl -sf -m 20 "$(cat url)/v1/messages" -H "x-api-key: $(cat key)" -d '{"model":"m","messages":[]}'"""
    agent = f"echo $ANTHROPIC_BASE_URL >url; echo $ANTHROPIC_API_KEY >key; {call}"
    turn = world.turn(agent, "--provider", "anthropic", "--check", f"! env | grep ANTHROPIC && ! {call}")
    assert len(requests()) == turn["usage"]["requests"] == 1


def test_the_check_starts_where_the_agent_did_with_its_variables_and_no_prompt(world):
    world.commit({"sub/file": ""})
    check = 'test -f file && test "$MODE" = fast && test -z "$(cat)" && git log -1'
    turn = world.turn("true", "prompt", "--env", "MODE=fast", "--check", check, cwd=world.project / "sub")
    assert turn["check"]["exitCode"] == 0


def test_a_check_whose_folder_was_removed_does_not_pass_in_another(world):
    world.commit({"sub/README.md": ""})
    turn = world.turn("cd ..; rm -r sub", "--check", "test -f README.md", cwd=world.project / "sub", expect=1)
    assert turn["check"]["exitCode"] != 0


@pytest.mark.parametrize("built", ["before", "meanwhile", "later"])
def test_newer_build_cache_does_not_decide_the_check(each_user, built):
    world = each_user
    makefile = "target/answer: answer\n\tmkdir -p target; cp answer $@\ntest: target/answer\n\tgrep right $<\n"
    world.commit({".gitignore": "target\n", "Makefile": makefile, "answer": "right\n"})
    world.call(["make", "test"])
    agent = "echo wrong >answer; touch -d 2001-01-01 answer; echo ready"
    if built == "later":
        world.cli("sprite", "create", "box")
        world.turn(agent, "--sprite", "box")
        world.call(["make", "-B", "test"])
        running = world.start("run", "--json", "true", "--sprite", "box", "--check", "make test")
    else:
        running = world.start("run", "--json", f"{agent}; sleep {int(built == 'meanwhile')}", "--check", "make test")
    if built == "meanwhile":
        wait_for_line(running, "ready")
        world.call(["make", "-B", "test"])
    assert json.loads(running.communicate(timeout=120)[0])["check"]["exitCode"] == 2
    assert (world.project / "target/answer").read_text() == "right\n"


def test_newer_build_cache_does_not_decide_the_check_of_a_file_that_the_turn_left_alone(world):
    world.commit({".gitignore": "target\n", "answer": "wrong\n"})
    world.write({"target/answer": ""})
    world.turn("true", "--check", "true")
    world.write({"target/answer": "right\n"})
    assert world.turn("true", "--check", "test ! target/answer -nt answer")["check"]["exitCode"] == 0


def test_a_failed_turn_never_passes_by_its_check(world):
    world.turn("exit 1", "--check", "true", expect=1)
    verdict, named = verify(world, "--require-check", "true")
    assert verdict == "rejected" and "turn" in named


@pytest.mark.parametrize("check", ["no-such-program", "kill -9 $$"])
def test_a_check_that_dies_has_failed(world, check):
    assert world.turn("true", "--check", check, expect=1)["check"]["exitCode"] != 0


@pytest.mark.parametrize(("reason", "code"), [("deadline", 124), ("cancelled", 130)])
def test_an_interrupted_check_keeps_the_work_and_does_not_pass(world, reason, code):
    limit = "2s" if reason == "deadline" else "5m"
    running = world.start("run", "--json", "touch work", "--check", "echo ready; sleep 300", "--timeout", limit)
    if reason == "cancelled":
        wait_for_line(running, "ready")
        running.send_signal(signal.SIGTERM)
    turn = json.loads(running.communicate(timeout=60)[0])
    assert (running.returncode, world.observed(turn, "check")["interrupted"]) == (code, reason)
    assert [file["path"] for file in turn["changes"]["files"]] == ["work"]
    assert verify(world) == ("rejected", {"check"})


@pytest.mark.parametrize("args", [["--check", ""], ["--check", " "], ["--check", "true", "--no-dir"]])
def test_a_check_with_nothing_to_run_or_judge_is_bad_input(world, args):
    assert "check" in world.cli("run", "true", *args, expect=2).stderr
