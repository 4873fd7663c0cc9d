"""Sprites that last from turn to turn, and `rollback`."""

import hashlib
import json
import re
import shlex
import signal

import pytest
from support.observe import changed, dependencies, in_sprite, listed, printed, sprites, start_until_ready


@pytest.fixture
def dev(world):
    """A world with the sprite `dev`."""
    world.cli("sprite", "create", "dev")
    return world


def append(world, word, *args):
    return world.turn(f"echo {word} >>README.md", "--sprite", "dev", *args)


def words(world):
    return in_sprite(world, "dev", "cat README.md").split()


def rollback(world, *args, **options):
    return json.loads(world.cli("rollback", "--json", *args, **options).stdout)


def previous(world, turn):
    return [found["digest"]["sha256"] for found in dependencies(world, turn) if found.get("name") == "previous-turn"]


def statement_digest(world, turn):
    return hashlib.sha256(world.cli("show", turn["id"], "--statement", text=False).stdout).hexdigest()


def test_each_turn_starts_where_the_last_one_ended(dev):
    first = dev.turn("echo 1 >one; echo kept >~/note", "--sprite", "dev")
    second = dev.turn("cp ~/note two", "--sprite", "dev")
    assert (first["spriteId"], changed(second)) == ("dev", {"two": "added"})
    assert second["changes"]["baseTree"] == first["changes"]["resultTree"]
    assert first["checkpointId"] != second["checkpointId"]


def test_a_sprite_keeps_the_project_that_it_has(dev):
    dev.commit({"README.md": "newer\n"})
    assert printed(dev, "cat README.md", "--sprite", "dev", cwd=dev.home) == "hello\n"


def test_a_change_made_by_exec_is_not_put_down_to_the_next_turn(dev):
    append(dev, "one")
    in_sprite(dev, "dev", "touch by-hand")
    assert changed(append(dev, "two")) == {"README.md": "modified"}


def test_exec_passes_streams_and_the_exit_code_and_records_no_turn(dev):
    result = dev.cli("sprite", "exec", "dev", "--", "sh", "-c", "cat; echo err >&2; exit 9", input="in", expect=9)
    assert (result.stdout, result.stderr, listed(dev)) == ("in", "err\n", [])


def test_a_sprite_can_have_no_project(world):
    world.cli("sprite", "create", "dev", "--no-dir")
    assert world.turn("test ! -e README.md", "--sprite", "dev")["changes"] is None
    assert "check" in world.cli("run", "true", "--sprite", "dev", "--check", "false", expect=2).stderr


@pytest.mark.parametrize("name", ["dev", "../up", ".hidden", "a b", "", "x" * 64])
def test_a_taken_or_invalid_name_is_refused(dev, name):
    append(dev, "one")
    dev.cli("sprite", "create", name, expect=2)
    assert (sprites(dev), words(dev)) == (["dev"], ["hello", "one"])


@pytest.mark.parametrize("command", ["sprite exec ghost -- true", "sprite destroy ghost", "rollback --sprite ghost"])
def test_an_unknown_sprite_is_named(dev, command):
    assert "ghost" in dev.cli(*command.split(), expect=2).stderr
    assert sprites(dev) == ["dev"]


@pytest.mark.parametrize("stale", ["echo old >/work/output", "mkdir -p /work/output/d", "ln -s prompt /work/output"])
def test_an_earlier_turns_output_is_not_attested_again(dev, stale):
    dev.turn(stale, "--sprite", "dev")
    assert dev.turn("test ! -e /work/output", "--sprite", "dev")["artifacts"]["files"] == []


def test_the_prompt_is_not_staged_through_an_earlier_turns_link(dev):
    dev.turn("ln -sf project/README.md /work/prompt", "--sprite", "dev")
    assert printed(dev, "cat /work/prompt README.md", "new ", "--sprite", "dev") == "new hello\n"


@pytest.mark.parametrize("way", ["latest", "turn", "result", "stdin", "comment"])
def test_rollback_restores_the_state_before_a_turn(dev, way):
    append(dev, "one")
    turn = append(dev, "two")
    saved = dev.root / "saved.json"
    saved.write_text(json.dumps(turn))
    args = {
        "turn": [turn["id"]],
        "result": ["--result", saved],
        "stdin": ["--result", "-"],
        "comment": ["--sprite", "dev"],
    }
    done = rollback(dev, *args.get(way, []), input=saved.read_text())
    assert (done["restored"], done["undone"]) == (turn["checkpointId"], [turn["id"]])
    assert words(dev) == ["hello", "one"]
    assert [turn["rolledBack"] for turn in listed(dev)] == [True, False]


def test_a_saved_result_goes_by_id_where_comments_are_alike(dev):
    first, _ = append(dev, "one"), append(dev, "two")
    chants = ["spriteId", "checkpointId", "turn", "artifacts", "provenance", "attestationRef"]
    rollback(dev, "--result", "-", input=json.dumps({key: first[key] for key in chants}))
    assert words(dev) == ["hello"]


def test_rollback_by_comment_takes_the_newest_with_that_comment(dev):
    append(dev, "one", "--checkpoint-comment", "mark")
    append(dev, "two", "--checkpoint-comment", "mark")
    append(dev, "three")
    dev.cli("rollback", "--sprite", "dev", "--checkpoint-comment", "absent", expect=2)
    assert words(dev) == ["hello", "one", "two", "three"]
    rollback(dev, "--sprite", "dev", "--checkpoint-comment", "mark")
    assert words(dev) == ["hello", "one"]


def test_rollback_names_later_turns_and_can_itself_be_undone(dev):
    turns = [append(dev, word)["id"] for word in ("one", "two", "three")]
    message = dev.cli("rollback", turns[1]).stderr
    assert [turn in message for turn in turns] == [False, True, True]
    assert words(dev) == ["hello", "one"]
    dev.cli(*shlex.split(re.search(r"`run-agent (rollback [^`]*)`", message)[1]))
    assert words(dev) == ["hello", "one", "two", "three"]
    assert not any(turn["rolledBack"] for turn in listed(dev))


def test_rollback_to_another_line_of_turns_swaps_just_those_that_differ(dev):
    turns = [append(dev, word)["id"] for word in ("one", "two", "three")]
    saved_as = json.loads(dev.cli("rollback", turns[1], "--json").stdout)["savedAs"]
    later = [append(dev, word)["id"] for word in ("four", "five")]
    back = json.loads(dev.cli("rollback", "--sprite", "dev", "--checkpoint-comment", saved_as, "--json").stdout)
    assert back["undone"] == later[::-1]
    assert {turn["id"] for turn in listed(dev) if turn["rolledBack"]} == set(later)


def test_rollback_restores_what_no_patch_holds(each_user):
    world = each_user
    world.commit({".gitignore": "*.log\n"})
    world.cli("sprite", "create", "dev")
    in_sprite(world, "dev", "echo 1 | tee a.log ~/note /work/output; mkdir empty; chmod 600 a.log; chmod 555 empty")
    state = "find /work ~ ! -path '*/.git/*' -printf '%p %y %m\n' | sort; cat a.log ~/note /work/output; git log"
    before = in_sprite(world, "dev", state)
    damage = "echo 2 >a.log; rm ~/note; rmdir empty; git commit -qm x --allow-empty; mkdir -p d/e; chmod 0 d/e d ."
    world.turn(damage, "--sprite", "dev")
    rollback(world)
    assert in_sprite(world, "dev", state) == before


def test_rollback_of_an_applied_turn_points_to_apply_reverse(dev):
    append(dev, "one")
    dev.cli("apply")
    assert "--reverse" in dev.cli("rollback").stderr
    assert (dev.project / "README.md").read_text() == "hello\none\n"


def test_rollback_of_a_finished_fresh_turn_has_nothing_to_do(world):
    turn = world.turn("touch a")
    assert rollback(world)["restored"] is None
    assert rollback(world, "--result", "-", input=json.dumps(turn))["restored"] is None


def test_rollback_restores_the_sprite_that_a_failed_turn_left(world):
    turn = world.turn("touch a; false", expect=1)
    rollback(world)
    assert in_sprite(world, turn["spriteId"], "ls") == "README.md\n"


def test_a_destroyed_sprites_turn_never_restores_a_namesake(dev):
    old = dev.turn("touch old ~/old", "--sprite", "dev")
    dev.cli("sprite", "destroy", "dev")
    assert (sprites(dev), dev.cli("diff").stdout) == ([], old["artifacts"]["diff"])
    dev.cli("rollback", old["id"], expect=2)
    dev.cli("sprite", "create", "dev")
    assert previous(dev, append(dev, "new")) == []
    dev.cli("rollback", old["id"], expect=2)
    assert in_sprite(dev, "dev", "ls -A ~; ls; cat README.md").split() == ["README.md", "hello", "new"]


@pytest.mark.parametrize(
    ("edit", "field"), [({"spriteId": "../dev"}, "spriteId"), ({"checkpointId": 1}, "checkpointId")]
)
def test_a_bad_saved_result_names_its_field(dev, edit, field):
    saved = json.dumps(append(dev, "one") | edit)
    assert field in dev.cli("rollback", "--result", "-", input=saved, expect=2).stderr
    assert words(dev) == ["hello", "one"]


def test_one_turn_at_a_time_holds_a_sprite(dev):
    append(dev, "one")
    holder = start_until_ready(dev, "echo two >>README.md; echo ready; sleep 300", "--sprite", "dev")
    for command in ("run true --sprite dev", "rollback --sprite dev", "sprite destroy dev", "sprite exec dev -- true"):
        assert "another turn holds" in dev.cli(*command.split(), expect=2).stderr
    holder.send_signal(signal.SIGINT)
    holder.communicate(timeout=60)
    append(dev, "three")
    assert words(dev) == ["hello", "one", "two", "three"]


def test_a_killed_runners_turn_is_listed_and_can_be_rolled_back(dev):
    runner = start_until_ready(dev, "echo half >>README.md; echo ready; sleep 300", "--sprite", "dev")
    runner.kill()
    runner.wait()
    assert [turn["status"] for turn in listed(dev)] == ["unfinished"]
    rollback(dev)
    assert (words(dev), listed(dev)) == (["hello"], [])


def test_a_statement_links_to_the_turn_that_the_sprite_last_held(dev):
    first, second = append(dev, "one"), append(dev, "two")
    rollback(dev)
    third = append(dev, "three")
    assert previous(dev, first) == []
    assert previous(dev, second) == previous(dev, third) == [statement_digest(dev, first)]
