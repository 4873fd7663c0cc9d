"""Runs in the guest, as root so that it can start units. run-agent itself always runs as an ordinary user."""

import os
import re
import shlex
import time
from contextlib import suppress
from pathlib import Path

from settings import BINARY, SETTINGS, World, prepare_user

MIB = 1 << 20
CHECKS = []

# The count is bounded, so that a missing cap fails the check and not the guest.
COUNT_FORKS = """
import os, signal
made = 0
try:
    while made < 40:
        if os.fork() == 0:
            signal.pause()
        made += 1
except BlockingIOError:
    pass
print(made)
"""


def check(function):
    CHECKS.append(function)
    return function


def equal(actual, expected):
    assert actual == expected, f"got {actual!r}, not {expected!r}"


def python(code):
    return f"python3 -S -c {shlex.quote(code)}"


def hold_memory(megabytes, seconds):
    # The bytes are not zero, so that their pages are really allocated.
    return python(f"import time; held = b'x' * {megabytes * MIB}; time.sleep({seconds})")


def hold_disk(megabytes, seconds):
    return f"head -c {megabytes}M /dev/zero >/work/fill && sleep {seconds}"


def add_node_modules(world):
    world.shell("mkdir -p node_modules/package; echo lent >node_modules/package/index.js")


def assert_node_modules_unchanged(world):
    folder = world.project / "node_modules"
    files = {str(path.relative_to(folder)): path.read_text() for path in folder.rglob("*") if path.is_file()}
    equal(files, {"package/index.js": "lent\n"})


def runner_cgroups():
    # Unlike `rglob`, `os.walk` passes over a cgroup that is removed meanwhile.
    folders = (folder.removeprefix("/sys/fs/cgroup") for folder, _, _ in os.walk("/sys/fs/cgroup"))
    return {folder for folder in folders if Path(folder).name.startswith("run-agent")}


def is_running(*argv):
    for pid in filter(str.isdigit, os.listdir("/proc")):
        with suppress(OSError):
            if Path("/proc", pid, "cmdline").read_text() == "".join(f"{word}\0" for word in argv):
                return True
    return False


@check
def setting_is_as_named(world):
    equal(world.finish(world.start("id", "-u")), "1000\n")
    cgroup = world.unit_cgroup()
    assert re.fullmatch(world.setting.cgroup_pattern, cgroup), f"started in {cgroup}"
    probe = 'cd "/sys/fs/cgroup$(cut -d: -f3 /proc/self/cgroup)" && test -w . && grep -qw memory cgroup.controllers'
    world.finish(world.start("sh", "-c", probe), expect=0 if world.setting.delegated else 1)


@check
def turn_is_applied_and_verified(world):
    readme = world.project / "README.md"
    turn = world.turn("echo edited >>README.md", "--check", "grep -q edited README.md")
    equal(turn["check"]["exitCode"], 0)
    equal(readme.read_text(), "hello\n")
    world.cli("export", "../receipt")
    world.cli("verify", "../receipt", "--tree", ".", expect=1)
    world.cli("apply")
    equal(readme.read_text(), "hello\nedited\n")
    world.cli("verify", "../receipt", "--tree", ".")


@check
def lent_folder_is_readable(world):
    add_node_modules(world)
    equal(world.printed("cat node_modules/package/index.js"), ["lent"])


@check
def lent_writes_are_thrown_away(world):
    add_node_modules(world)
    script = "cd node_modules; echo changed >>package/index.js; echo new >new.js; cat package/index.js new.js"
    equal(world.printed(script), ["lent", "changed", "new"])
    assert_node_modules_unchanged(world)
    equal(world.printed("cd node_modules; ls; cat package/index.js"), ["package", "lent"])


@check
def lent_folder_can_be_replaced(world):
    add_node_modules(world)
    script = "ls node_modules; rm -rf node_modules; mkdir node_modules; ls -A node_modules | wc -l"
    equal(world.printed(script), ["package", "0"])
    assert_node_modules_unchanged(world)


@check
def lending_works_at_a_long_path(world):
    world.new_project("/".join(["long" * 25] * 3))
    add_node_modules(world)
    equal(world.printed("cd node_modules/package; echo changed >>index.js; cat index.js"), ["lent", "changed"])
    assert_node_modules_unchanged(world)


@check
def memory_over_the_cap_stops_the_turn(world):
    equal(world.turn(hold_memory(400, 30), "--memory", "100M", expect=124)["stopped"], "memory")


@check
def memory_under_the_cap_completes(world):
    equal(world.turn(hold_memory(10, 3), "--memory", "100M")["turn"]["status"], "completed")


@check
def disk_over_the_cap_stops_the_turn(world):
    equal(world.turn(hold_disk(400, 30), "--disk-size", "50M", expect=124)["stopped"], "disk")


@check
def disk_under_the_cap_completes(world):
    equal(world.turn(hold_disk(10, 3), "--disk-size", "50M")["turn"]["status"], "completed")


@check
def processes_are_capped(world):
    equal(world.printed(python(COUNT_FORKS)), ["40"])
    [made] = world.printed(python(COUNT_FORKS), "--max-processes", "20")
    assert 10 <= int(made) < 20, f"{made} forks succeeded"


@check
def tmp_is_capped(world):
    [size] = world.printed("head -c 8M /dev/zero >/tmp/fill || true; stat -c %s /tmp/fill", "--tmp-size", "1M")
    assert 0 < int(size) <= MIB, f"/tmp took {size} bytes"


@check
def deadline_stops_the_turn(world):
    equal(world.turn("sleep 30", "--timeout", "1s", expect=124)["stopped"], "deadline")


@check
def statement_gives_the_limits(world):
    sandbox = world.sandbox_annotations(world.turn("true", "--memory", "100M", "--disk-size", "50M"))
    equal(sandbox["enforcedLimits"]["memoryBytes"], 100 * MIB)
    equal(sandbox["enforcedLimits"]["diskBytes"], 50 * MIB)
    measured = sandbox["measuredLimits"]
    assert "diskBytes" in measured, f"measuredLimits is {measured}"
    assert ("memoryBytes" in measured) != world.setting.delegated, f"measuredLimits is {measured}"


@check
def cgroups_stay_in_the_unit(world):
    # What an earlier check left behind is not this turn's.
    earlier, seen, saw_agent = runner_cgroups(), set(), False
    process = world.start(BINARY, "run", "sleep 5", "--timeout", "1m")
    deadline = time.monotonic() + 120
    while process.poll() is None and time.monotonic() < deadline:
        seen |= runner_cgroups() - earlier
        saw_agent = saw_agent or is_running("sleep", "5")
        time.sleep(0.1)
    world.finish(process)
    assert saw_agent, "the turn was never seen running"
    equal(sorted(cgroup for cgroup in seen if not cgroup.startswith(f"{world.unit_cgroup()}/")), [])
    assert seen or not world.setting.delegated, "the turn made no cgroup in a delegated unit"


def run_check(name, setting, function):
    started = time.monotonic()
    try:
        function(World(setting, function.__name__))
    except Exception as error:  # noqa: BLE001, since one broken check must not hide the rest.
        reason = str(error) if isinstance(error, AssertionError) else repr(error)
        print(f"FAIL {name}: {' '.join(reason.split())[:1000]}")
        return False
    print(f"ok   {name} ({time.monotonic() - started:.0f} s)")
    return True


def main():
    print(f"Linux {os.uname().release}")
    prepare_user()
    wanted = re.compile(Path(__file__).with_name("filter").read_text())
    results = [
        run_check(name, setting, function)
        for setting in SETTINGS
        for function in CHECKS
        if wanted.search(name := f"{setting.name}/{function.__name__}")
    ]
    print(f"{results.count(True)} passed, {results.count(False)} failed")


if __name__ == "__main__":
    main()
