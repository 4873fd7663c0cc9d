"""The only copy of a turn's work is never removed, and what nobody saw end is never signed."""

import json

import pytest
from support.disks import fill, mounted, move_store
from support.evidence import contents, export
from support.observe import changed, gc, in_sprite, listed, sprites, start_until_ready

MB = 1 << 20


def kill_after(world, work, *args):
    """Returns the id of a turn whose runner was killed once its agent had done the work."""
    running = start_until_ready(world, f"{work}; echo ready; sleep 300", *args)
    running.kill()
    running.wait()
    return next(turn["id"] for turn in listed(world) if turn["status"] == "unfinished")


def shown(world, turn):
    return json.loads(world.cli("show", turn, "--json").stdout)


@pytest.mark.parametrize("backend", ["local", "fly"])
def test_gc_stores_a_killed_turns_work_before_it_destroys_the_sprite(world, backend):
    if backend == "fly":
        world.emulator()
    turn = kill_after(world, "echo precious >new; echo said >/work/output", "--backend", backend)
    collected = gc(world, "--backend", backend)
    assert (collected["salvaged"], len(collected["sprites"])) == ([turn], 1)
    assert json.loads(world.cli("sprite", "list", "--json", "--backend", backend).stdout) == []
    assert "+precious" in world.cli("diff").stdout
    assert contents(export(world, turn, "--unsigned")).keys() == {"changes.patch", "output"}
    assert "no receipt" in world.cli("apply", expect=1).stderr
    world.cli("apply", "--force")
    assert (world.project / "new").read_text() == "precious\n"


def test_a_salvaged_turn_has_no_receipt_to_show(world):
    turn = kill_after(world, "echo precious >new")
    gc(world)
    assert [(turn["status"], turn["receipt"]) for turn in listed(world)] == [("interrupted", False)]
    assert "no receipt" in world.cli("show").stdout
    for command in ("verify", "export ../out", "show --statement", "show --html", "apply --force --commit"):
        assert "no receipt" in world.cli(*command.split(), turn, expect=1).stderr
    assert not (world.root / "out").exists() and not (world.project / "new").exists()


def test_a_killed_turn_that_did_nothing_leaves_nothing(world):
    kill_after(world, "true")
    assert gc(world)["salvaged"] == []
    assert (listed(world), sprites(world)) == ([], [])


def test_a_salvaged_turn_does_not_take_the_place_of_a_later_one(world):
    kill_after(world, "echo precious >new")
    later = world.turn("echo later >other")
    gc(world)
    assert json.loads(world.cli("show", "--json").stdout)["id"] == later["id"]


def test_work_that_was_not_searched_for_secrets_is_not_applied_unasked(world):
    world.env["TOKEN"] = "a-secret-value"
    kill_after(world, "echo $TOKEN >new", "--env", "TOKEN")
    del world.env["TOKEN"]
    gc(world)
    assert "secrets" in world.cli("apply", "--force", expect=1).stderr
    assert "a-secret-value" not in world.cli("show", "--json").stdout


def test_a_killed_turns_stash_keeps_its_sprite(world):
    turn = kill_after(world, "echo stashed >README.md; git stash -q; echo precious >new")
    assert gc(world, "--older-than", "0s")["sprites"] == []
    assert changed(shown(world, turn)) == {"new": "added"}
    assert in_sprite(world, *sprites(world), "git show stash:README.md") == "stashed\n"


def test_a_killed_turn_in_a_failed_turns_sprite_is_salvaged_too(world):
    failed = world.turn("echo first >one; exit 1", expect=1)
    turn = kill_after(world, "echo second >two", "--sprite", failed["spriteId"])
    assert gc(world, "--older-than", "0s")["salvaged"] == [turn]
    assert (changed(shown(world, turn)), sprites(world)) == ({"two": "added"}, [])


def test_a_killed_turns_work_is_stored_before_another_turn_builds_on_it(world):
    turn = kill_after(world, "echo precious >new")
    world.turn("rm new", "--sprite", *sprites(world))
    gc(world, "--older-than", "0s")
    assert (changed(shown(world, turn)), sprites(world)) == ({"new": "added"}, [])


def test_work_outlasts_a_full_disk_and_is_collected_once_there_is_room(world):
    with mounted(world.root / "disk", 32 * MB) as disk:
        move_store(world, disk)
        world.turn("true")
        fill(disk, 12 * MB)
        assert "kept" in world.cli("run", "echo precious >new; head -c 8M /dev/urandom >big", expect=3).stderr
        assert gc(world, "--older-than", "0s", expect=3)["sprites"] == []
        assert in_sprite(world, *sprites(world), "cat new") == "precious\n"
        (disk / "ballast").unlink()
        (turn,) = gc(world)["salvaged"]
        assert (changed(shown(world, turn)), sprites(world)) == ({"big": "added", "new": "added"}, [])


def test_the_sprites_of_killed_runs_do_not_pile_up_and_their_work_stays(world):
    turns = {kill_after(world, f"echo {number} >new") for number in range(23)}
    world.turn("true")
    assert len(sprites(world)) == 20
    assert {turn["id"] for turn in listed(world)} > turns
    assert len([turn for turn in listed(world) if turn.get("receipt") is False and turn["files"] == 1]) == 3


def test_no_earlier_turn_is_taken_for_one_that_was_cut_short(world):
    world.turn("touch earlier")
    turn = kill_after(world, "touch later")
    for command in ("apply", "diff", "show", "verify", "rollback"):
        assert turn in world.cli(command, expect=2).stderr
    assert gc(world)["salvaged"] == [turn]


@pytest.mark.parametrize("collected", [False, True], ids=["by-the-next-turn", "by-gc"])
def test_a_killed_turn_in_a_named_sprite_takes_its_place_among_the_others(world, collected):
    world.cli("sprite", "create", "box")
    first = world.turn("echo 1 >>notes", "--sprite", "box")["id"]
    second = kill_after(world, "echo 2 >>notes", "--sprite", "box")
    if collected:
        assert gc(world, "--older-than", "0s")["salvaged"] == [second]
    third = world.turn("echo 3 >>notes", "--sprite", "box")["id"]
    world.cli("apply", first)
    assert second in world.cli("apply", third, expect=1).stderr
    world.cli("apply", second, "--force")
    world.cli("apply", third)
    assert (world.project / "notes").read_text() == "1\n2\n3\n"
    assert json.loads(world.cli("rollback", second, "--json").stdout)["undone"] == [third, second]
    assert in_sprite(world, "box", "cat notes") == "1\n"
