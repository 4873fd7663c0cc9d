"""Files that change, deep trees, few descriptors and a reader that has stalled are all normal."""

import json
import random
import resource
import shutil
import sys
import threading
import time

import pytest
from support.observe import changed, listed, start_until_ready

MB = 1 << 20
# A process starts with its parent's peak, so that parent must be a small one.
PEAK_MEMORY = """
import resource, subprocess, sys
print(subprocess.call(sys.argv[1:]), resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""
FLOOD = "yes $(seq -s x 300)"


@pytest.mark.parametrize("backend", ["local", "fake"])
def test_files_that_vanish_or_change_while_the_project_is_read_end_no_turn(world, backend):
    world.commit({f"d{number % 4}/f{number}": "old\n" for number in range(100)} | {"log": ""})
    stop = threading.Event()

    def churn():
        while not stop.wait(0.001):
            world.write({f"{name}{number}.tmp": "x" for name in ("d0/", "scratch/") for number in range(10)})
            (world.project / "log").write_bytes(bytes(random.randrange(2 * MB)))
            shutil.rmtree(world.project / "scratch")
            for path in world.project.glob("d0/*.tmp"):
                path.unlink()

    busy = threading.Thread(target=churn)
    busy.start()
    try:
        for _ in range(12):
            turn = world.turn("echo x >new", "--backend", backend)
            assert changed(turn) == ({"new": "added"} if backend == "local" else {})
    finally:
        stop.set()
        busy.join()


@pytest.mark.parametrize("backend", ["local", "fly"])
def test_a_deep_tree_that_is_ignored_does_not_lose_the_turn(world, backend):
    if backend == "fly":
        world.emulator()
    world.commit({".gitignore": "build/\n"})
    for _ in range(2):
        turn = world.turn(f"test ! -e build; echo x >new; mkdir -p build/{'d/' * 300}", "--backend", backend)
        assert changed(turn) == {"new": "added"}


def test_a_low_limit_on_descriptors_ends_no_turn(world):
    world.commit({f"{top}/{'d/' * 120}file": "old\n" for top in "abcd"})
    few = {"preexec_fn": lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))}
    turn = world.turn("find ? -name file -exec sed -i s/old/new/ {} +", "--check", "true", **few)
    assert len(changed(turn)) == 4
    world.cli("apply", "--commit", **few)
    world.cli("gc", "--older-than", "0s", **few)


def test_the_time_limit_holds_and_the_result_comes_while_nobody_reads_stderr(world):
    running = world.start("run", "--json", "--timeout", "500ms", f"{FLOOD} & sleep 3; touch late; wait")
    turn = json.loads(running.stdout.readline())
    assert (turn["stopped"], changed(turn)) == ("deadline", {})


def test_a_signal_ends_a_turn_whose_stderr_nobody_reads(world):
    running = start_until_ready(world, f"touch new; echo ready; {FLOOD}")
    time.sleep(0.5)
    running.terminate()
    assert running.wait(30) == 130
    assert [(turn["status"], turn["files"], turn["receipt"]) for turn in listed(world)] == [("interrupted", 1, True)]


def test_a_signal_ends_a_command_in_a_sprite_whose_output_nobody_reads(world):
    world.cli("sprite", "create", "box")
    running = world.start("sprite", "exec", "box", "--", "yes")
    running.stdout.readline()
    time.sleep(0.5)
    running.terminate()
    assert running.wait(30) == 130


def test_a_turn_that_must_end_during_a_long_diff_still_has_a_true_patch(world):
    chance = random.Random(1)
    world.commit({name: "".join(chance.choices(["0\n", "1\n", "2\n"], k=1_000_000)) for name in ("table", "next")})
    running = start_until_ready(world, "cp next table; echo ready")
    running.terminate()
    running.communicate(timeout=60)
    world.git("apply", input=world.cli("diff").stdout)
    assert (world.project / "table").read_bytes() == (world.project / "next").read_bytes()


@pytest.mark.parametrize("count", [4, 30])
def test_too_many_images_are_refused_in_little_memory(world, count):
    image = world.root / "shot.png"
    image.write_bytes(b"\x89PNG\r\n\x1a\n" + bytes(10 * MB - 8))
    command = [world.binary, "run", "--no-dir", "true", *["--image", image] * count]
    code, kibibytes = map(int, world.call([sys.executable, "-c", PEAK_MEMORY, *command]).stdout.split())
    assert code == 2 and kibibytes < 200 << 10
