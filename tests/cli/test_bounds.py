"""A command that takes too much disk or memory is stopped, and its turn is collected and attested."""

import os

import pytest
from support.observe import changed

# Each takes a number of megabytes.
FILLS = {
    "work folder": "head -c {}MB /dev/zero >/work/big",
    "home": "head -c {}MB /dev/zero >~/big",
    "lent folder": "head -c {}MB /dev/zero >target/big",
    "cache": "head -c {}MB /dev/zero >~/.cargo/registry/big",
    "deleted file": "exec 3>/work/big; rm /work/big; head -c {}MB /dev/zero >&3",
    "closed folder": "mkdir /work/d; exec 3>/work/d/big; chmod 0 /work/d; head -c {}MB /dev/zero >&3; exec 3>&-",
    "empty files": "mkdir /work/d; cd /work/d; seq {}00 | xargs touch",
}
HOLD = "python3 -c 'import mmap, os, time; size = {} * 10**6; %s; time.sleep(60)' & sleep 1"
HOLDS = {
    "one process": HOLD % 'data = b"x" * size',
    "many processes": HOLD % '[os.fork() for _ in range(3)]; data = b"x" * (size // 8)',
    "shared memory": HOLD % 'data = mmap.mmap(-1, size); [data.write(b"x" * 10**6) for _ in range(size // 10**6)]',
    "memory file": HOLD % 'file = os.memfd_create("a"); [os.write(file, b"x" * 10**6) for _ in range(size // 10**6)]',
    "/tmp": "head -c {}MB /dev/zero >/tmp/big",
}


def only_the_larger_is_stopped(world, command, flags, reason):
    world.turn(f"set -e; {command.format(10)}; sleep 0.2", *flags)
    turn = world.turn(f"echo partial >work.txt; {command.format(300)}; sleep 60", *flags, expect=124)
    assert (turn["turn"]["status"], turn["stopped"], changed(turn)) == ("interrupted", reason, {"work.txt": "added"})
    assert world.observed(turn, "interruption") == {"reason": reason}
    world.cli("verify", "--allow-failed")


@pytest.mark.parametrize("place", FILLS)
def test_disk_is_capped_and_what_was_there_does_not_count(each_user, place):
    world = each_user
    world.commit({".gitignore": "target/\n", "Cargo.toml": "", "target/old": b"\0" * 60_000_000})
    world.write({".cargo/registry/a": ""}, world.home)
    only_the_larger_is_stopped(world, FILLS[place], ["--disk-size", "50M"], "disk")


def test_a_large_project_does_not_count_against_the_cap_on_disk(world):
    world.write({"large": os.urandom(8 << 20)})
    world.turn("sleep 2.2", "--disk-size", "2M")


def test_a_command_that_ends_at_once_past_its_disk_is_interrupted_all_the_same(world):
    assert world.turn("fallocate -l 300M /work/big", "--disk-size", "50M", expect=124)["stopped"] == "disk"


@pytest.mark.parametrize("way", HOLDS)
def test_memory_is_capped_with_no_cgroup(each_user, way):
    only_the_larger_is_stopped(each_user, HOLDS[way], ["--memory", "100M"], "memory")


def test_memory_that_processes_share_counts_once(world):
    program = 'import os, time; data = b"x" * 60 * 10**6; [os.fork() for _ in range(3)]; time.sleep(1)'
    world.turn(f"python3 -c '{program}'", "--memory", "120M")


def test_a_check_is_capped_too(world):
    turn = world.turn("true", "--check", "head -c 300MB /dev/zero >big; sleep 60", "--disk-size", "50M", expect=124)
    assert (turn["turn"]["status"], turn["check"]["stopped"]) == ("completed", "disk")


def test_the_defaults_cannot_fill_the_machine_and_the_receipt_says_how_they_are_held(world):
    sandbox = world.observed(world.turn("true"), "sandbox")
    space = os.statvfs(world.store)
    assert 0 < sandbox["enforcedLimits"]["diskBytes"] < space.f_bavail * space.f_frsize / 2
    assert 0 < sandbox["enforcedLimits"]["memoryBytes"] < os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    assert "diskBytes" in sandbox["measuredLimits"]
