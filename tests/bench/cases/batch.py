"""Many turns in one process."""

import json
import subprocess
import time
from collections.abc import Iterator
from contextlib import suppress
from statistics import median

from support.world import World

from ..memory import children, descriptors, proportional, resident
from ..report import MB, Row, megabytes, memory, race, verdict
from ..scripts import sandbox
from ..settings import Settings
from ..timing import compare, timed
from ..workspace import new_world, requests

MOST_SECONDS = 4
SOAK_JOBS = 4
# The allocator's noise, and the files that the turns in flight have open.
MEMORY_TOLERANCE, DESCRIPTOR_TOLERANCE = 2 * MB, SOAK_JOBS


def _completed(line: str | bytes) -> bool:
    return json.loads(line)["turn"]["status"] == "completed"


def parallel(settings: Settings) -> Iterator[Row]:
    count = settings.parallel_turns
    with new_world() as world:

        def ours() -> float:
            done = timed(world, [world.binary, "batch", requests(world, "sleep 2", count), "-j", str(count)])
            assert sum(map(_completed, done.stdout.splitlines())) == count
            return done.seconds

        def theirs() -> float:
            return timed(world, ["xargs", "-n1", f"-P{count}", *sandbox(), "sleep"], input="2\n" * count).seconds

        medians = compare(settings, ours, theirs)
        assert min(medians) >= 2
        case = f"{count} turns of `sleep 2` at once"
        row = race(case, medians, "`xargs -P` and bubblewrap")
        yield row._replace(target=f"within {MOST_SECONDS} s", result=verdict(medians.ours <= MOST_SECONDS))
        yield memory(f"{case}, runner's PSS a turn", _runner_memory(world, count) / count, 2 * MB)


def _runner_memory(world: World, count: int) -> int:
    """The most that the runner and its sandboxes' first processes hold while every turn runs.

    It has a batch of its own, because reading PSS slows the processes that are read.
    """
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    runner = world.start("batch", requests(world, "sleep 5", count), "-j", str(count), **quiet)
    totals = []
    while runner.poll() is None:
        forks = children(runner.pid)
        if len(forks) >= count:
            with suppress(FileNotFoundError, ProcessLookupError):
                totals.append(sum(map(proportional, [runner.pid, *forks])))
        time.sleep(0.25)
    assert runner.returncode == 0, f"the batch exited {runner.returncode}"
    assert totals, "the turns never all ran at once"
    return max(totals)


def soak(settings: Settings) -> Iterator[Row]:
    count = settings.many_turns
    # By tenth of the run. The last is left out: the runner may exit while its output is still in the pipe.
    early, late = 1, 6 if settings.quick else 8
    sizes: dict[int, list[int]] = {early: [], late: []}
    files: dict[int, list[int]] = {early: [], late: []}
    with new_world() as world:
        arguments = [requests(world, "true", count), "--backend", "fake", "-j", str(SOAK_JOBS)]
        runner, completed = world.start("batch", *arguments, stderr=subprocess.DEVNULL), 0
        for line in runner.stdout:
            if (tenth := completed * 10 // count) in sizes:
                sizes[tenth].append(resident(runner.pid))
                files[tenth].append(descriptors(runner.pid))
            completed += _completed(line)
        assert runner.wait() == 0 and completed == count, f"{completed} of {count} turns completed"
    case, then = f"{count:,} turns on the fake", "early in the run"
    before, after = median(sizes[early]), median(sizes[late])
    target, met = f"no growth, within {MEMORY_TOLERANCE // MB} MB", after - before <= MEMORY_TOLERANCE
    yield Row(
        f"{case}, late RSS",
        megabytes(after),
        f"{megabytes(before)}, {then}",
        f"{after / before:.2f}x",
        target,
        verdict(met),
    )
    before, after = median(files[early]), median(files[late])
    target, met = f"no growth, within {DESCRIPTOR_TOLERANCE}", after - before <= DESCRIPTOR_TOLERANCE
    yield Row(
        f"{case}, late descriptors", f"{after:g}", f"{before:g}, {then}", f"{after / before:.2f}x", target, verdict(met)
    )
