"""Damage to the store is contained, reported and healed, and no cache is taken for evidence."""

import json
import os
import random
import shutil

import pytest
from support.evidence import Key, export, verify
from support.observe import changed, in_sprite, listed, notices, printed

MB = 1 << 20
DATA = random.Random(1).randbytes(5 * MB)
PIECE = DATA[3 * MB :][:32]
PASSED = ("passed", set())
# Prints whether each path has the flag of `chattr +d`, and then sets it.
NO_DUMP = """
import fcntl, os, struct
for path in (".", "folder", "folder/file", "/work", "/home/sprite"):
    file = os.open(path, os.O_RDONLY)
    (flags,) = struct.unpack("l", fcntl.ioctl(file, 0x80086601, bytes(8)))
    print(flags & 0x40)
    fcntl.ioctl(file, 0x40086602, struct.pack("l", flags | 0x40))
"""


def stored_files(world):
    return [path for path in world.store.rglob("*") if path.is_file() and not path.is_symlink()]


def holders(world, data, below=""):
    found = [path for path in stored_files(world) if path.is_relative_to(world.store / below)]
    found = [path for path in found if data in path.read_bytes()]
    assert found
    return found


def overwrite(paths, data, damage):
    for path in paths:
        path.write_bytes(path.read_bytes().replace(data, damage))


def flip(paths, data=PIECE):
    overwrite(paths, data, bytes([data[0] ^ 1]) + data[1:])


def remove(paths):
    for path in paths:
        path.unlink()


def truncate(paths):
    for path in paths:
        os.truncate(path, MB)


def store_finding(world, expect):
    return next(
        finding
        for finding in json.loads(world.cli("doctor", "--json", expect=expect).stdout)
        if finding["subject"] == "store"
    )


each_damage = pytest.mark.parametrize("damage", [flip, remove, truncate])


@each_damage
@pytest.mark.parametrize("warm", [False, True], ids=["cold", "warm"])
def test_a_turn_reads_damaged_content_again_from_the_project(world, damage, warm):
    world.commit({"data": DATA})
    world.turn("true")
    if not warm:
        world.cli("gc", "--older-than", "0s")
    damage(holders(world, PIECE, "packs"))
    turn = world.turn("git fsck && echo more >>data && cp data copy", "--check", "git fsck && cmp data copy")
    world.cli("apply")
    assert (world.project / "copy").read_bytes() == DATA + b"more\n"
    assert verify(world, turn["id"], "--tree", ".") == PASSED


def test_a_check_gets_the_true_files_that_the_turn_left_alone(world):
    world.write({"data": DATA})
    world.turn("true")
    flip(holders(world, PIECE, "packs"))
    sum_ = world.call(["cksum", "data"]).stdout.strip()
    world.turn("touch new", "--check", f"test \"$(cksum data)\" = '{sum_}'")


@each_damage
def test_apply_and_rollback_heal_what_they_read(world, damage):
    world.write({"data": DATA})
    world.cli("sprite", "create", "box")
    turn = world.turn("mv data moved", "--sprite", "box")["id"]
    damage(holders(world, PIECE, "packs"))
    world.cli("apply")
    damage(holders(world, PIECE, "packs"))
    world.cli("rollback", turn, "--no-checkpoint")
    assert world.cli("sprite", "exec", "box", "--", "cat", "data", text=False).stdout == DATA


@pytest.mark.parametrize("command", [["diff"], ["export", "../out"], ["doctor"]], ids=lambda command: command[0])
def test_a_damaged_patch_is_written_again_from_its_trees(world, command):
    world.turn("seq 900000 >numbers")
    patch = world.cli("diff").stdout
    flip(holders(world, b"+450000\n"), b"+450000\n")
    assert verify(world)[0] == "forged"
    world.cli(*command)
    assert (verify(world), world.cli("diff").stdout) == (PASSED, patch)


@each_damage
def test_doctor_names_what_is_lost_and_all_else_works(world, damage):
    other = world.turn("echo two >>README.md")["id"]
    world.write({"data": DATA})
    lost = world.turn("rm data")["id"]
    (world.project / "data").unlink()
    world.cli("gc", "--older-than", "0s")
    assert store_finding(world, 0)["health"] == "ok"
    damage(holders(world, PIECE))
    detail = store_finding(world, 3)["detail"]
    assert lost in detail and other not in detail
    assert "damaged" in world.cli("apply", lost, "--reverse", expect=3).stderr
    world.cli("apply", other)
    world.turn("true")
    world.cli("gc", "--turns-older-than", "0s")
    assert store_finding(world, 0)["health"] == "ok"


def test_gc_frees_space_though_content_is_missing(world):
    world.write({"data": DATA})
    world.turn("true")
    world.cli("sprite", "create", "box", "--no-dir")
    world.turn("head -c 8M /dev/urandom >~/junk", "--sprite", "box", "--no-dir")
    world.turn("true", "--sprite", "box", "--no-dir")
    world.cli("sprite", "destroy", "box")
    remove(holders(world, PIECE, "packs"))
    assert json.loads(world.cli("gc", "--json").stdout)["bytes"] > 7 * MB


def test_a_damaged_record_hides_no_other_turn_and_no_other_is_taken_for_it(world):
    first, spoiled = (world.turn(f"echo {name} >>README.md", name)["id"] for name in ("first", "spoil-this-one"))
    world.cli("gc")
    overwrite(holders(world, b'"spoil-this-one"'), b'"spoil-this-one"', b'"spoil"this"one"')
    assert [turn["id"] for turn in listed(world)] == [first]
    assert "damaged" in world.cli("list").stderr
    assert "damaged" in world.cli("apply", expect=3).stderr
    assert spoiled in store_finding(world, 3)["detail"]
    world.cli("apply", first, "--dry-run")

    world.cli("gc", "--older-than", "0s")
    overwrite(holders(world, b'"spoil"this"one"'), b'"spoil"this"one"', b'"spoil-this-one"')
    world.cli("apply", spoiled)


def test_doctor_names_a_turn_whose_receipt_is_damaged(world):
    turn = world.turn("true")["id"]
    signature = json.loads((export(world) / "turn.sigstore.json").read_text())["dsseEnvelope"]["signatures"][0]["sig"]
    world.cli("gc")
    piece = signature[20:40].encode()
    overwrite(holders(world, piece), piece, piece[::-1])
    assert turn in store_finding(world, 3)["detail"]


def test_a_damaged_database_is_an_error_that_says_what_to_do(world):
    world.turn("true")
    world.cli("gc")
    with open(world.store / "store.db", "r+b") as database:
        database.write(bytes(100))
    assert "backup" in world.cli("list", expect=3).stderr
    assert "backup" in store_finding(world, 3)["fix"]


@pytest.mark.parametrize("loss", ["missing", "damaged", "swapped"])
def test_the_signing_key_is_never_replaced_in_silence(world, loss):
    earlier, key = world.turn("true")["id"], world.store / "signing-key.pem"
    key.unlink()
    if loss != "missing":
        key.write_text("" if loss == "damaged" else Key(world.root).private.read_text())
    for command in (["run", "true"], ["key"]):
        assert "signing key" in world.cli(*command, expect=3).stderr
    assert loss == "swapped" or verify(world, earlier) == PASSED

    key.unlink(missing_ok=True)
    (world.store / "signing-key.pub").rename(world.root / "earlier.pub")
    assert "key.new" in notices(world.turn("true"))
    assert verify(world, earlier, "--key", world.root / "earlier.pub") == PASSED


@pytest.mark.parametrize("altered", ["HELLO\n", "something longer\n", None])
def test_a_file_that_is_altered_in_a_warm_copy_is_not_the_agents_work(world, altered):
    world.turn("true")
    (path,) = world.store.glob("idle/*/root/work/project/README.md")
    before = path.stat()
    if altered:
        path.write_text(altered)
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    else:
        path.rename(path.with_name("planted"))
    assert changed(world.turn("cp README.md copy")) == {"copy": "added"}
    world.cli("apply")
    assert (world.project / "copy").read_text() == "hello\n"


def test_no_flipped_bit_in_a_stat_cache_is_signed(world):
    world.commit({f"d{number % 3}/f{number}": f"{number}\n" for number in range(9)})
    true, chance = world.turn("cat d*/* >all")["changes"], random.Random(1)
    for _ in range(20):
        world.turn("cat d*/* >all")
        for cache in [*world.store.glob("cache/source-*"), *world.store.glob("idle/*/stat-cache")]:
            data = bytearray(cache.read_bytes())
            data[chance.randrange(len(data))] ^= 1 << chance.randrange(8)
            cache.write_bytes(data)
        assert world.turn("cat d*/* >all")["changes"] == true


def test_no_file_flag_of_one_turn_reaches_the_next(world):
    world.commit({"folder/file": "text\n"})
    world.commit({"no_dump.py": NO_DUMP})
    assert printed(world, "python3 no_dump.py; python3 no_dump.py").split() == ["0"] * 5 + ["64"] * 5
    assert printed(world, "python3 no_dump.py").split() == ["0"] * 5


def test_a_named_sprite_whose_cache_is_damaged_is_read_again(world):
    world.cli("sprite", "create", "box")
    (world.store / "sprites/box/stat-cache").write_bytes(b"junk")
    assert changed(world.turn("cp README.md copy", "--sprite", "box")) == {"copy": "added"}
    assert in_sprite(world, "box", "cat copy") == "hello\n"


def test_a_warm_copy_that_is_broken_is_made_again(world):
    world.turn("true")
    shutil.rmtree(*world.store.glob("idle/*/root"))
    assert changed(world.turn("cp README.md copy")) == {"copy": "added"}


def test_a_named_sprite_goes_on_though_all_packs_are_lost_and_the_project_has_changed(world):
    world.commit({"data": DATA, ".gitignore": "*.log\n"})
    world.cli("sprite", "create", "box")
    first = world.turn("seq 200000 >numbers; touch ignored.log", "--sprite", "box")["id"]
    world.commit({"data": "gone\n"})
    remove(list((world.store / "packs").iterdir()))
    assert changed(world.turn("echo more >>numbers", "--sprite", "box")) == {"numbers": "modified"}
    world.cli("apply", first)
    world.cli("apply")


@pytest.mark.parametrize("emptied", [False, True], ids=["removed", "emptied"])
def test_packs_are_not_taken_for_garbage_when_the_database_is_lost(world, emptied):
    world.write({"data": DATA})
    world.turn("true")
    remove(list(world.store.glob("store.db*")))
    if emptied:
        (world.store / "store.db").touch()
    assert "backup" in world.cli("gc", expect=3).stderr
    assert holders(world, PIECE, "packs")
