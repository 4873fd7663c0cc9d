"""Timing commands, and taking turns between two sides."""

import os
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

from support.world import World

from .settings import Settings

Argv = Sequence[str | Path]
# Prepares, acts, checks that the work was done, and returns the seconds that acting took.
Sample = Callable[[], float]

USUAL_ROUNDS, MOST_ROUNDS = 3, 21
ENOUGH_SECONDS, TOO_MANY_SECONDS = 2, 20
# More than a second, which is the coarsest timestamp that git compares.
AGE_SECONDS = 2.1


class Timed(NamedTuple):
    seconds: float
    stdout: str


class Medians(NamedTuple):
    ours: float
    theirs: float


def timed(world: World, argv: Argv, **options: Any) -> Timed:
    started = time.perf_counter()
    # With a timeout, Python polls for the exit, and its sleeps would be counted.
    done = world.call(argv, timeout=None, text=False, **options)
    return Timed(time.perf_counter() - started, done.stdout.decode(errors="replace"))


def flush(settings: Settings) -> None:
    """Keeps one side from paying to write out what the other left in the page cache."""
    if not settings.quick:
        os.sync()


def let_files_age(settings: Settings) -> None:
    """A stat cache cannot trust a file that is as new as the cache, and reads it again."""
    if not settings.quick:
        time.sleep(AGE_SECONDS)


def interleave(settings: Settings, *sides: Sample) -> list[float]:
    """Each side's median. The order flips every round, and slow sides get fewer rounds."""
    samples: list[list[float]] = [[] for _ in sides]
    order = list(zip(sides, samples, strict=True))
    started = time.monotonic()
    for rounds in range(1, (2 if settings.quick else MOST_ROUNDS) + 1):
        for side, seconds in order:
            flush(settings)
            seconds.append(side())
        order.reverse()
        if time.monotonic() - started > (ENOUGH_SECONDS if rounds >= USUAL_ROUNDS else TOO_MANY_SECONDS):
            break
    return [median(seconds) for seconds in samples]


def compare(settings: Settings, ours: Sample, theirs: Sample) -> Medians:
    return Medians(*interleave(settings, ours, theirs))


def compare_warm(settings: Settings, ours: Sample, theirs: Sample) -> Medians:
    """Leaves out the runs that fill each side's caches."""
    ours()
    let_files_age(settings)
    ours()
    theirs()
    return compare(settings, ours, theirs)
