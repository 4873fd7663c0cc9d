"""A change that is cut short is given to nobody, and holds up nothing else. `tests/faults` tries every step of each."""

import json
import re
import shutil
import signal
import subprocess

import pytest
from faults import steps
from support.disks import read_only
from support.evidence import contents, export, wait_until
from support.observe import in_sprite, notices, sprites

FILES = {f"f{number}": "old\n" for number in range(6)}
REWRITE = "for file in f?; do echo new >$file; done"


def texts(project):
    return sorted(path.read_text() for path in project.glob("f?"))


def stages(world):
    return list(world.project.glob(".run-agent-apply-*"))


def kill_when(world, command, is_halfway):
    """Kills the command at the first of its steps at which it is halfway."""
    for step in range(1, 400):
        steps.run(world, command, steps.KILL, step)
        if is_halfway():
            return
        world.cli("list")
    raise AssertionError("it was never caught halfway")


@pytest.fixture
def half_applied(world):
    world.commit(FILES)
    world.trees = world.turn(REWRITE)["changes"]
    kill_when(world, ["apply"], lambda: len(texts(world.project)) == 3)
    return world


def test_an_apply_is_settled_once_its_disk_can_be_written_and_holds_up_no_other_project(half_applied):
    world, other = half_applied, half_applied.root / "other"
    world.write({"file": "text\n"}, other)
    with read_only(world.project):
        said = world.cli("list").stderr
        assert "could not" in said and "undone" not in said
        assert "half done" in world.cli("run", "true", expect=3).stderr
        assert "recovery" in world.cli("doctor", expect=3).stdout
        world.turn("echo more >>file", cwd=other)
        world.cli("apply", cwd=other)
    assert "undone" in world.cli("list").stderr
    assert texts(world.project) == ["old\n"] * 6 and world.git("status", "--porcelain", "--ignored") == ""


@pytest.mark.parametrize("replaced", [False, True], ids=["gone", "replaced"])
def test_an_apply_is_settled_where_its_project_has_moved_to(half_applied, replaced):
    world = half_applied
    moved = world.project.rename(world.root / "moved")
    if replaced:
        world.write({"other": "project\n"})
    assert "not there" in world.cli("list", cwd=moved).stderr
    assert "apply" not in world.cli("list", cwd=moved).stderr
    turn = world.turn("true", cwd=moved)
    assert "undone" in notices(turn)["apply.recovered"]
    assert turn["changes"]["baseTree"] == world.trees["baseTree"]


def test_an_apply_is_undone_from_the_store_if_its_folder_is_cleaned_away(half_applied):
    world = half_applied
    world.git("clean", "-fdxq")
    assert "undone" in world.cli("list").stderr
    assert texts(world.project) == ["old\n"] * 6 and world.git("status", "--porcelain", "--ignored") == ""


def test_only_the_files_that_cannot_go_back_are_kept_and_by_their_paths(world):
    world.commit(FILES)
    world.write({"f5": "mine\n"})
    world.turn(REWRITE)
    kill_when(world, ["apply"], lambda: len(texts(world.project)) == 3)
    world.git("stash", "-q")
    said = world.cli("list").stderr
    (kept,) = world.project.glob(".run-agent-kept-*/files")
    assert "`f5`" in said and str(kept) in said
    assert contents(kept) == {"f5": ("file", b"mine\n")}


def test_half_an_apply_that_the_store_does_not_know_is_refused(half_applied):
    world = half_applied
    copy = shutil.copytree(world.project, world.root / "copy")
    assert "cut short" in world.cli("run", "true", cwd=copy, expect=1).stderr


def test_a_turn_waits_for_an_apply_to_its_project(world):
    world.commit({f"d{number % 10}/f{number}": "old\n" for number in range(1500)})
    trees = world.turn("sed -i s/old/new/ d*/*")["changes"]
    applying = world.start("apply")
    wait_until(lambda: stages(world))
    applying.send_signal(signal.SIGSTOP)
    turn = world.start("run", "--json", "true")
    with pytest.raises(subprocess.TimeoutExpired):
        turn.wait(1)
    applying.send_signal(signal.SIGCONT)
    assert json.loads(turn.communicate(timeout=60)[0])["changes"]["baseTree"] == trees["resultTree"]


def test_a_commit_is_not_made_for_a_killed_apply_once_git_has_moved_on(world):
    world.commit(FILES)
    world.turn(REWRITE)
    # With its branch locked, the files are all in place and the commit waits.
    lock = world.project / ".git/refs/heads/main.lock"
    lock.touch()
    assert "next command" in world.cli("apply", "--commit", expect=1).stderr
    assert "could not" in world.cli("list").stderr and stages(world)
    lock.unlink()
    world.git("commit", "-qm", "mine")
    assert "moved on" in world.cli("list").stderr
    assert (world.git("log", "-1", "--format=%s"), texts(world.project), stages(world)) == ("mine\n", ["new\n"] * 6, [])


def test_the_command_that_finishes_a_rollback_names_the_state_before_it(world):
    world.commit(FILES)
    world.cli("sprite", "create", "box")
    turn, told = world.turn(REWRITE, "--sprite", "box")["id"], []

    def is_told():
        told.extend(re.findall(r"before-rollback-\w+", world.cli("list").stderr))
        return told

    kill_when(world, ["rollback", turn], is_told)
    (saved,) = told
    assert in_sprite(world, "box", "cat f? | uniq") == "old\n"
    world.cli("rollback", "--sprite", "box", "--checkpoint-comment", saved)
    assert in_sprite(world, "box", "cat f? | uniq") == "new\n"


def test_a_half_made_sprite_that_others_could_have_used_is_refused_and_not_destroyed(world):
    world.emulator()
    fly = ["sprite", "--backend", "fly"]

    def names():
        return [sprite["name"] for sprite in json.loads(world.cli(*fly, "list", "--json").stdout)]

    kill_when(world, [*fly, "create", "box"], names)
    world.cli("gc", "--backend", "fly", expect=3)
    assert "half done" in world.cli("run", "true", "--backend", "fly", "--sprite", "box", expect=3).stderr
    world.cli(*fly, "destroy", "box")
    assert names() == sprites(world) == []


def test_an_export_can_be_repeated_but_overwrites_nothing(world):
    first = world.turn("touch one")["id"]
    receipt = contents(export(world))
    assert contents(export(world, first)) == receipt
    world.turn("touch two")
    assert "not an empty folder" in world.cli("export", world.root / "receipt", expect=2).stderr
    (world.root / "receipt/changes.patch").write_text("mine\n")
    assert "not an empty folder" in world.cli("export", world.root / "receipt", first, expect=2).stderr
