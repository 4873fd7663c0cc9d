"""A fault at each file-system step of each command, and one list of what must hold afterwards.

`FAULT_SAMPLE` is how many steps to try of each command and fault, or `all`. `FAULT_SEED` picks them.
"""

import json
import os
import random
import shutil

import pytest
from support.disks import mounted
from support.evidence import contents, verify
from support.observe import listed, sprites
from support.world import World

from . import steps
from .scenarios import FILES, SCENARIOS

SAMPLE, SEED = os.environ.get("FAULT_SAMPLE", "3"), os.environ.get("FAULT_SEED", "1")
PARTS = ("store", "project", "out")
LOOK = "find . -path ./.git -prune -o -printf '%p %y %m %l\\n' -type f -exec cat {} \\; | sort; git status --porcelain"


@pytest.fixture
def in_memory(world):
    """A kill leaves the page cache whole, so waiting for a real disk would prove nothing more."""
    with mounted(world.root / "memory", 256 << 20) as disk:
        inner = World(disk)
        for part in PARTS:
            (disk / part).mkdir(exist_ok=True)
        inner.commit(FILES)
        yield inner
        inner.stop()


def state(world):
    """All that a command may change only as a whole. Its first step is the user's next command."""
    has_box = "box" in sprites(world)
    turns = listed(world, "--all")
    # A turn that is cut short in a named sprite says so, and waits for this.
    for turn in turns:
        if turn["status"] == "unfinished" and turn["spriteId"] == "box":
            world.cli("rollback", turn["id"])
    return {
        "files": contents(world.project),
        "git": world.call(["sh", "-c", "git status --porcelain; git log --all --format='%T %D' | sort"]).stdout,
        "sprite": has_box and world.cli("sprite", "exec", "box", "--", "sh", "-c", LOOK).stdout,
        "marks": [
            (turn["applied"], turn["rolledBack"]) for turn in turns if turn.get("applied") or turn.get("rolledBack")
        ],
        "exported": contents(world.root / "out"),
    }


def patches(world, said=""):
    """Those of all turns, after `gc` has had its chance to take or lose them. Every receipt must verify."""
    world.cli("gc", "--older-than", "0s")
    # A turn that could not ask git what else the agent did keeps its sprite, and says so.
    assert all(name == "box" or f"`{name}` is kept" in said for name in sprites(world))
    found = set()
    for turn in listed(world, "--all"):
        assert not turn["receipt"] or verify(world, turn["id"], "--allow-failed") == ("passed", set())
        result = json.loads(world.cli("show", turn["id"], "--json").stdout)
        found.add((result["changes"]["baseTree"], result["changes"]["resultTree"], result["artifacts"]["diff"]))
    return found


def next_turn(world):
    changes = world.turn("git fsck && cat a >copy")["changes"]
    return changes["baseTree"], changes["resultTree"]


class Trials:
    def __init__(self, world, name):
        self.world, self.command = world, SCENARIOS[name](world)
        self.is_turn = self.command[0] == "run"
        world.call(["cp", "-a", *PARTS, world.home], cwd=world.root)
        self.reset()
        self.before = state(world)
        if self.command[0] == "doctor":
            world.cli("doctor")
        self.patches_before = patches(world)
        self.reset()
        world.cli(*self.command)
        self.after, self.patches_after, self.next_turn = state(world), patches(world), next_turn(world)

    def reset(self):
        self.world.stop()
        for part in PARTS:
            shutil.rmtree(self.world.root / part)
        self.world.call(["cp", "-a", *PARTS, self.world.root], cwd=self.world.home)

    def check(self, done):
        world = self.world
        assert done.code in (0, 1, 2, 3, -9) and "panicked" not in done.stderr

        # It is wholly before or wholly after, and after if the command said so.
        now = state(world)
        assert now == self.after or (now == self.before and done.code != 0)
        if self.command[0] == "doctor":
            world.cli("doctor")

        # No work is gone, and nothing is signed or stored but what a run with no fault gives.
        found = patches(world, done.stderr)
        assert self.patches_before <= found
        assert {patch for patch in found if patch[0] != patch[1]} <= self.patches_after or self.is_partial(done, found)
        if "precious" in done.written_by_others and "--sprite" not in self.command:
            assert found >= self.patches_after

        # The same command can be run again, and the next turn sees the true project.
        if now != self.after:
            world.cli(*self.command)
            assert state(world) == self.after
        assert next_turn(world) == self.next_turn

    def is_partial(self, done, found):
        """An agent that was stopped halfway leaves some of its work, with no receipt."""
        unsigned = [turn for turn in listed(self.world, "--all") if not turn["receipt"]]
        is_cut_short = self.is_turn and "precious" not in done.written_by_others
        return is_cut_short and len(found - self.patches_after) == len(unsigned) == 1


@pytest.mark.parametrize("fault", steps.FAULTS)
@pytest.mark.parametrize("name", SCENARIOS)
def test_a_fault_at_any_step_leaves_all_whole(in_memory, name, fault, record_property):
    trials = Trials(in_memory, name)
    trials.reset()
    counted = steps.run(in_memory, trials.command, fault)
    assert counted.code == 0, counted.stderr
    chosen = range(1, counted.steps + 1)
    if SAMPLE != "all":
        chosen = random.Random(f"{SEED} {name} {fault}").sample(chosen, min(int(SAMPLE), len(chosen)))
    failures, hits = [], 0
    for step in chosen:
        trials.reset()
        done = steps.run(in_memory, trials.command, fault, step)
        hits += bool(done.hit)
        try:
            trials.check(done)
        except AssertionError as error:
            failures.append(f"step {step}, {done.hit}, exit {done.code}: {done.stderr}\n{str(error)[:900]}")
    record_property("faults", hits)
    assert hits
    if failures:
        pytest.fail(f"{len(failures)} of {hits} faults:\n\n" + "\n\n".join(failures[:4]), pytrace=False)
