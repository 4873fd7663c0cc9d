"""Killed commands, full disks and `gc` lose no finished turn and leave no project half applied."""

import json
import os
import random
import shutil
import time

import pytest
from support.disks import fill, mounted, move_store
from support.evidence import contents, export, verify, wait_for_line, wait_until
from support.observe import gc, sprites

PASSED = ("passed", set())
MB = 1 << 20
FILES = {f"d{n % 8}/f{n}": f"{n}\n" for n in range(120)}
REWRITE = "sed -i s/$/x/ d[0-4]/*; mv d5 moved; rm -r d6 d7; touch d6; ln -s d0 d7"


def move_project(world, disk):
    world.project = shutil.copytree(world.project, disk / "project")


@pytest.fixture
def small_disk(world):
    with mounted(world.root / "disk", 32 * MB) as disk:
        yield disk


@pytest.fixture
def in_memory(world):
    """A kill leaves the page cache whole, so waiting for a real disk would prove nothing more."""
    with mounted(world.root / "memory", 512 * MB) as disk:
        move_store(world, disk)
        move_project(world, disk)
        yield


def listed(world):
    return {turn["id"]: turn for turn in json.loads(world.cli("list", "--json", "--all").stdout)}


def disk_use(world):
    return int(world.call(["du", "-sk", world.store]).stdout.split()[0]) << 10


def assert_whole(world, turn_id):
    """Exporting reads every byte of the receipt, and applying in both directions every changed file."""
    receipt = export(world, turn_id)
    assert verify(world, receipt, "--allow-failed") == PASSED
    shutil.rmtree(receipt)
    before = contents(world.project)
    world.cli("apply", turn_id, "--force")
    world.cli("apply", turn_id, "--reverse")
    assert contents(world.project) == before


def kill_mid_turn(world, *args):
    running = world.start("run", "echo half >README.md; echo ready; sleep 300", *args)
    wait_for_line(running, "ready")
    running.kill()
    running.wait()


def duration(action):
    start = time.monotonic()
    action()
    return time.monotonic() - start


def kill_after(process, seconds):
    """Whether it was still running, and what it had printed."""
    time.sleep(seconds)
    process.kill()
    stdout, stderr = process.communicate(timeout=60)
    assert process.returncode in (0, -9), stderr
    return process.returncode == -9, stdout


def test_an_unfinished_turn_is_reported_once_and_rolled_back(each_user):
    world = each_user
    before = contents(world.project)
    kill_mid_turn(world)
    first = world.cli("list", "--json")
    (turn,) = json.loads(first.stdout)
    assert turn["status"] == "unfinished" and f"rollback {turn['id']}" in first.stderr
    assert world.cli("list").stderr == ""
    world.cli("rollback", turn["id"])
    assert (listed(world), sprites(world), contents(world.project)) == ({}, [], before)


def test_an_unfinished_turn_says_what_it_is_to_other_commands(world):
    kill_mid_turn(world)
    (name,) = listed(world)
    for command in ("show", "apply", "verify"):
        assert "unfinished" in world.cli(command, name, expect=2).stderr


def test_rolling_back_an_unfinished_turn_restores_its_reused_sprite(world):
    world.cli("sprite", "create", "box")
    finished = world.turn("echo finished >README.md", "--sprite", "box")
    kill_mid_turn(world, "--sprite", "box")
    (unfinished,) = listed(world).keys() - {finished["id"]}
    world.cli("rollback", unfinished)
    assert world.cli("sprite", "exec", "box", "--", "cat", "README.md").stdout == "finished\n"
    assert unfinished not in listed(world)


def test_gc_frees_old_sprites_and_turns_and_says_how_much(world):
    world.cli("sprite", "create", "mine")
    turn = world.turn(f"head -c {MB} /dev/urandom >big; exit 1", expect=1)
    assert gc(world)["sprites"] == []
    for args, destroyed, turns in [("--older-than", [turn["spriteId"]], 0), ("--turns-older-than", [], 1)]:
        assert_whole(world, turn["id"])
        before, freed = disk_use(world), gc(world, args, "0s")
        assert (freed["sprites"], freed["turns"]) == (destroyed, turns)
        assert freed["bytes"] >= MB and freed["bytes"] == pytest.approx(before - disk_use(world), abs=MB / 2)
    assert (listed(world), sprites(world)) == ({}, ["mine"])
    assert world.cli("sprite", "exec", "mine", "--", "cat", "README.md").stdout == "hello\n"


def test_gc_keeps_all_that_a_kept_turn_needs(world):
    world.write({"only-in-the-base": os.urandom(200_000)})
    world.cli("sprite", "create", "box")
    work = "rm only-*; head -c 200000 /dev/urandom | tee new >/work/output; echo said"
    turns = [world.turn(work, "--keep-transcript", *args) for args in ([], ["--sprite", "box"])]
    gc(world, "--older-than", "0s", "--turns-older-than", "1h")
    for turn in turns:
        assert_whole(world, turn["id"])
        assert world.cli("show", turn["id"], "--transcript").stdout == "said\n"
    world.cli("rollback", turns[1]["id"])
    restored = world.cli("sprite", "exec", "box", "--", "cat", "only-in-the-base", text=False).stdout
    assert restored == (world.project / "only-in-the-base").read_bytes()


def test_a_turn_after_gc_trusts_no_cache_of_what_was_freed(world):
    world.commit(FILES)
    first = world.turn(REWRITE, "--check", "git fsck")
    gc(world, "--turns-older-than", "0s")
    second = world.turn(REWRITE, "--check", "git fsck")
    assert second["changes"] == first["changes"]
    assert_whole(world, second["id"])


def test_gc_leaves_a_running_turn_alone(world):
    world.write({"uncommitted": os.urandom(100_000)})
    running = world.start("run", "--json", "mv uncommitted moved; echo ready; sleep 300")
    wait_for_line(running, "ready")
    done = world.cli("gc", "--json", "--older-than", "0s", "--turns-older-than", "0s")
    assert json.loads(done.stdout)["sprites"] == [] and "unfinished" not in done.stderr
    running.terminate()
    turn = json.loads(running.communicate(timeout=60)[0])
    assert len(turn["changes"]["files"]) == 2
    assert_whole(world, turn["id"])


def test_gc_racing_with_turns_breaks_none(world):
    world.commit(FILES)
    turns = []
    for n in range(6):
        collector = world.start("gc", "--older-than", "0s")
        turns.append(world.turn(f"echo {n} >new", "--check", "test -f d0/f0"))
        assert collector.wait(60) == 0, collector.stderr.read()
    for turn in turns:
        assert_whole(world, turn["id"])


@pytest.mark.parametrize(
    ("code", "args"), [(0, []), (1, []), (0, ["--sprite", "box"])], ids=["done", "failed", "reused"]
)
def test_disk_use_levels_off_without_gc(world, in_memory, code, args):
    world.commit({"big": os.urandom(MB)})
    world.cli("sprite", "create", "box")
    work, sizes = f"date +%N >small; test -f ~/cache || head -c {MB} /dev/urandom >~/cache; exit {code}", []
    for turns in (22, 10):
        for _ in range(turns):
            world.turn(work, *args, expect=code)
        sizes.append(disk_use(world))
    assert sizes[1] - sizes[0] < 2 * MB


def test_gc_frees_the_checkpoints_of_forgotten_turns_on_a_sprite_that_stays(world):
    world.cli("sprite", "create", "box")
    for _ in range(8):
        world.turn(f"head -c {MB} /dev/urandom >~/cache", "--sprite", "box")
    assert gc(world, "--older-than", "0s", "--turns-older-than", "0s")["turns"] == 8
    assert disk_use(world) < 4 * MB


def test_killed_runs_lose_no_finished_turn(world, in_memory):
    chance = random.Random(1)
    world.commit(FILES)
    before = contents(world.project)
    args = ["run", "--json", "date +%N | tee d0/f0 /work/output", "--check", "true"]
    world.cli(*args)
    window, finished, kills = duration(lambda: world.cli(*args)), set(), 0
    while kills < 70:
        killed, printed = kill_after(world.start(*args), chance.uniform(0, window))
        kills, window = kills + killed, window * (1.03 if killed else 0.8)
        finished |= {json.loads(printed)["id"]} if printed.endswith(b"\n") else set()
        now = {name for name, turn in listed(world).items() if turn.get("receipt")}
        assert now >= finished
        finished = now
    assert contents(world.project) == before
    unfinished = sorted(name for name, turn in listed(world).items() if turn["status"] == "unfinished")
    assert unfinished
    for name in unfinished[::4]:
        world.cli("rollback", name)
    gc(world)
    signed = {name for name, turn in listed(world).items() if turn["receipt"]}
    assert (signed, sprites(world), os.listdir(world.store / "sprites")) == (finished, [], [])
    for name in finished:
        assert verify(world, name) == PASSED
    turn = world.turn(*args[2:])
    assert [file["path"] for file in turn["changes"]["files"]] == ["d0/f0"]
    assert_whole(world, turn["id"])


def is_staging(world):
    return any(name.startswith(".run-agent-apply-") for name in os.listdir(world.project))


def test_killed_applies_leave_all_or_nothing(world, in_memory):
    chance = random.Random(2)
    world.commit(FILES)
    turn, base = world.turn(REWRITE)["id"], contents(world.project)
    window = duration(lambda: world.cli("apply"))
    states, applied, kills, half_done = {False: base, True: contents(world.project)}, True, 0, 0
    while kills < 80 or half_done < 3:
        assert kills < 500, "too few kills land between two renames"
        process = world.start("apply", *["--reverse"] * applied)
        # Most of an apply is spent before its first write, so most kills wait for that.
        if kills % 4:
            wait_until(lambda: is_staging(world) or process.poll() is not None)  # noqa: B023
        killed, _ = kill_after(process, chance.uniform(0, window))
        kills, window = kills + killed, window * (1.1 if killed else 0.7)
        visible = {name: entry for name, entry in contents(world.project).items() if not name.startswith(".run-agent")}
        half_done += visible not in states.values()
        if kills % 5 == 0:
            kill_after(world.start("list"), chance.uniform(0, 0.02))
        applied = listed(world)[turn]["applied"]
        assert contents(world.project) == states[applied]


def test_what_the_user_wrote_after_a_killed_apply_survives_recovery(world, in_memory):
    world.commit({f"f{n:04}": "base\n" for n in range(1500)})
    world.turn("sed -i s/base/turn/ f*")
    last, applied = world.project / "f1499", False
    while last.exists():
        process = world.start("apply", *["--reverse"] * applied)
        wait_until(lambda: not last.exists() or process.poll() is not None)  # noqa: B023
        kill_after(process, 0)
        applied = last.exists() and json.loads(world.cli("list", "--json").stdout)[0]["applied"]
    last.write_text("mine\n")
    said = world.cli("list").stderr
    assert "undone" in said and ".run-agent-kept-" in said
    assert last.read_text() == "mine\n"
    others = [path.read_text() for path in world.project.glob("f*") if path != last]
    assert len(others) == 1499 and len(set(others)) == 1


def test_killed_collections_lose_nothing_that_is_kept(world, in_memory):
    chance = random.Random(3)
    world.commit(FILES)
    kept = world.turn(f"{REWRITE}; head -c 100000 /dev/urandom >big")["id"]
    world.cli("sprite", "create", "mine")
    # Content that only a destroyed sprite named, a failed turn's sprite and a warm copy give it work.
    world.write({"garbage": os.urandom(300_000)})
    world.cli("sprite", "create", "doomed")
    failed = world.turn("exit 1", expect=1)["id"]
    world.write({"garbage": os.urandom(300_000)})
    world.cli("sprite", "create", "doomed-too")
    (world.project / "garbage").unlink()
    world.turn("true")
    for name in ("doomed", "doomed-too"):
        world.cli("sprite", "destroy", name)
    turns, receipt = listed(world).keys(), contents(export(world, kept, name="first"))
    world.call(["cp", "-a", world.store, world.root / "untidy"])
    window, kills = duration(lambda: gc(world, "--older-than", "0s")), 0
    while kills < 50:
        if kills % 5 == 0:
            assert_whole(world, kept)
            assert world.turn("git fsck && test -f d7/f119")["changes"]["files"] == []
            shutil.rmtree(world.store)
            world.call(["cp", "-a", world.root / "untidy", world.store])
        killed, _ = kill_after(world.start("gc", "--older-than", "0s"), chance.uniform(0, window))
        kills, window = kills + killed, window * (1.1 if killed else 0.7)
        assert contents(export(world, kept)) == receipt
        shutil.rmtree(world.root / "receipt")
    gc(world, "--older-than", "0s")
    assert (listed(world).keys(), sprites(world), verify(world, failed, "--allow-failed")) == (turns, ["mine"], PASSED)


def on_full_disk(world, disk, free, *args):
    fill(disk, free)
    done = world.cli(*args, expect=None)
    (disk / "ballast").unlink()
    assert "panicked" not in done.stderr
    assert done.returncode == 0 or "space" in done.stderr or "full" in done.stderr, (free, done.stderr)
    return done


def test_a_full_store_loses_no_finished_turn(world, small_disk):
    move_store(world, small_disk)
    work = "head -c 200000 /dev/urandom >new"
    finished, codes = {world.turn(work)["id"]}, set()
    for free in [0, 16, 48, 96, 160, 256, 384, 512, 640, 768, 1024, 4096]:
        done = on_full_disk(world, small_disk, free << 10, "run", "--json", work)
        codes.add(done.returncode)
        finished |= {json.loads(done.stdout)["id"]} if done.returncode == 0 else set()
        assert listed(world).keys() >= finished
    assert {0, 3} <= codes <= {0, 1, 3}
    gc(world, "--older-than", "0s")
    for name in finished:
        assert_whole(world, name)
    assert sprites(world) == []


def test_gc_makes_room_in_a_full_store(world, small_disk):
    move_store(world, small_disk)
    turn = world.turn(f"head -c {4 * MB} /dev/zero >~/cache; touch new; exit 1", expect=1)
    fill(small_disk, 0)
    gc(world, "--older-than", "0s")
    assert shutil.disk_usage(small_disk).free >= 3 * MB
    assert_whole(world, turn["id"])


@pytest.mark.parametrize("move", [move_store, move_project], ids=["store", "project"])
def test_a_full_disk_leaves_an_apply_whole_or_undone(world, small_disk, move):
    move(world, small_disk)
    world.commit(FILES)
    turn, base = world.turn(REWRITE)["id"], contents(world.project)
    world.cli("apply")
    states, codes = {False: base, True: contents(world.project)}, set()
    for free in [0, 4, 16, 32, 40, 48, 56, 64, 80, 96, 128, 256, 2048]:
        world.cli("apply", "--reverse")
        gc(world)
        code = on_full_disk(world, small_disk, free << 10, "apply").returncode
        codes.add(code)
        assert listed(world)[turn]["applied"] == (code == 0), free
        assert contents(world.project) == states[code == 0], free
    assert codes == {0, 3}


def test_an_export_to_a_full_disk_leaves_nothing(world, small_disk):
    world.turn("head -c 200000 /dev/urandom >new")
    assert on_full_disk(world, small_disk, 64 << 10, "export", small_disk / "receipt").returncode == 3
    assert contents(small_disk) == {}
