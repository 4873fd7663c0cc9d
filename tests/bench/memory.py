"""Measuring other processes' memory, in bytes."""

import os
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from support.world import World

from .timing import Argv, Timed, timed
from .workspace import tool


def timed_with_peak(world: World, argv: Argv, **options: Any) -> tuple[Timed, int]:
    """The peak is the largest RSS of the program or of any descendant that was waited for.

    GNU time starts it, because the kernel would count Python's RSS towards Python's own child.
    """
    report = world.root / "peak"
    done = timed(world, [tool("time"), "--format=%M", f"--output={report}", *argv], **options)
    return done, int(report.read_text()) * 1024


def resident(pid: int) -> int:
    return _field(pid, "status", "VmRSS")


def proportional(pid: int) -> int:
    """PSS, which can be summed over processes that share pages."""
    return _field(pid, "smaps_rollup", "Pss")


def descriptors(pid: int) -> int:
    return len(os.listdir(f"/proc/{pid}/fd"))


def children(pid: int) -> list[int]:
    found = []
    for name in filter(str.isdigit, os.listdir("/proc")):
        with suppress(FileNotFoundError, ProcessLookupError):
            if int(Path(f"/proc/{name}/stat").read_bytes().rpartition(b")")[2].split()[1]) == pid:
                found.append(int(name))
    return found


def _field(pid: int, file: str, name: str) -> int:
    match = re.search(rf"^{name}:\s+(\d+) kB", Path(f"/proc/{pid}/{file}").read_text(), re.MULTILINE)
    if match is None:
        raise ProcessLookupError(f"process {pid} has exited")
    return int(match[1]) * 1024
