"""The table's rows."""

from typing import NamedTuple

from .timing import Medians

MB = 1_000_000
STREAMING_LIMIT = 64 * MB
HEADER = "| Case | run-agent | Alternative | Ratio | Target | Result |\n|---|--:|---|--:|---|---|"


class Row(NamedTuple):
    case: str
    ours: str
    alternative: str = ""
    ratio: str = ""
    target: str = ""
    result: str = ""

    def __str__(self) -> str:
        return f"| {' | '.join(self)} |"


def duration(seconds: float) -> str:
    if seconds >= 1:
        return f"{seconds:.2f} s"
    return f"{seconds * 1000:.{1 if seconds >= 0.01 else 2}f} ms"


def megabytes(count: float) -> str:
    return f"{count / MB:.1f} MB"


def binary_size(count: int) -> str:
    return f"{count / (1 << 30):g} GiB" if count >= 1 << 30 else f"{count / (1 << 20):g} MiB"


def verdict(met: bool) -> str:
    return "met" if met else "**missed**"


def pace(speedup: float, digits: str = ".2f") -> str:
    return f"{speedup:{digits}}x faster" if speedup >= 1 else f"{1 / speedup:{digits}}x slower"


def race(case: str, medians: Medians, alternative: str, speedup: float | None = None) -> Row:
    """`speedup` is the target: the least that the alternative's time divided by ours may be."""
    ratio = medians.theirs / medians.ours
    row = Row(case, duration(medians.ours), f"{duration(medians.theirs)}, {alternative}", pace(ratio))
    if speedup is None:
        return row
    target = "no slower" if speedup == 1 else f"{'at least' if speedup > 1 else 'at most'} {pace(speedup, 'g')}"
    return row._replace(target=target, result=verdict(ratio >= speedup))


def memory(case: str, used: float, limit: int = STREAMING_LIMIT) -> Row:
    return Row(case, megabytes(used), target=f"under {limit // MB} MB", result=verdict(used < limit))


def broken(case: str) -> Row:
    return Row(case, "", result="**not measured**")
