"""What the first release stored still opens, whole. `tests/formats/make-1` says what is in the archive."""

import json
import shutil

import pytest
from support.evidence import export, verify
from support.observe import files_in, in_sprite
from support.world import REPOSITORY


@pytest.fixture
def old(world):
    """A world with the archive's store and project, and the ids of its four turns, oldest first."""
    shutil.rmtree(world.project)
    world.call(["tar", "--no-same-owner", "-xzf", REPOSITORY / "tests/formats/1.tar.gz"], cwd=world.root)
    world.ids = [turn["id"] for turn in reversed(json.loads(printed_then(world, "list.json")))]
    assert len(world.ids) == 4
    return world


def printed_then(world, name):
    return (world.root / "printed" / name).read_text()


def holds(now, then):
    """Whether JSON has all that it had. It may have gained keys."""
    if isinstance(then, dict):
        return all(key in now and holds(now[key], value) for key, value in then.items())
    if isinstance(then, list):
        return len(now) == len(then) and all(map(holds, now, then))
    return now == then


@pytest.mark.parametrize("collected", [False, True], ids=["as-left", "after-gc"])
def test_its_turns_list_show_and_diff_as_they_did(old, collected):
    if collected:
        old.cli("gc")
    assert holds(json.loads(old.cli("list", "--all", "--json").stdout), json.loads(printed_then(old, "list.json")))
    for turn in old.ids:
        assert holds(json.loads(old.cli("show", turn, "--json").stdout), json.loads(printed_then(old, f"{turn}.json")))
        assert old.cli("show", turn, "--statement").stdout == printed_then(old, f"{turn}.statement")
        assert old.cli("diff", turn).stdout == printed_then(old, f"{turn}.patch")
        assert verify(old, turn, "--allow-failed") == ("passed", set())
    assert "report" in old.cli("show", old.ids[0], "--transcript").stdout


@pytest.mark.parametrize("flags", [[], ["--commit"]], ids=["files", "commit"])
def test_its_turn_applies_and_its_receipt_verifies(old, flags):
    gate = [old.root / "receipt", "--key", old.root / "key.pub", "--tree", ".", "--require-check", "grep two a.txt"]
    base = old.git("rev-parse", "HEAD").strip()
    assert verify(old, *gate) == ("rejected", {"a.txt", "bin/tool", "link", "old.txt"})
    old.cli("apply", old.ids[0], "--dir", ".", *flags)
    assert files_in(old.project) == {
        b"a.txt": ("file", b"one\ntwo\n"),
        b"bin/tool": ("program", b"\0\1"),
        b"link": ("link", b"a.txt"),
    }
    assert verify(old, *gate, "--base", base) == ("passed", set())
    old.commit()
    assert verify(old, *gate, "--base", "HEAD") == ("rejected", {"base"})


def test_its_key_and_its_export_are_the_same_bytes(old):
    assert old.cli("key").stdout == (old.root / "key.pub").read_text()
    assert files_in(export(old, old.ids[0], name="again")) == files_in(old.root / "receipt")


def test_its_receipt_is_refused_once_altered(old):
    manifest = old.root / "receipt/tree.json"
    manifest.write_text(manifest.read_text().replace("a.txt", "a.txu"))
    assert verify(old, old.root / "receipt") == ("forged", {"tree.json"})


def test_its_sprites_go_on_and_roll_back(old):
    failed = json.loads(printed_then(old, f"{old.ids[1]}.json"))
    assert in_sprite(old, failed["spriteId"], "cat half.txt") == "half\n"
    turn = old.turn("echo third >>notes", "--sprite", "dev", "--check", "git log -1 && grep third notes")
    assert "\n second\n+third\n" in turn["artifacts"]["diff"]
    old.cli("rollback", old.ids[3])
    assert in_sprite(old, "dev", "cat notes") == "first\n"


def test_its_artifacts_can_be_read(old):
    (old.root / "host.json").write_text(json.dumps({"storageDir": str(old.root / "artifacts")}))
    got = old.cli("artifact", "get", "report", "--artifact-host", old.root / "host.json")
    assert got.stdout == "all is well"
