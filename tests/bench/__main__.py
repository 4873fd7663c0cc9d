"""Times run-agent beside what people use today, and prints a Markdown table.

The exit code is 1 if a case could not be measured. A missed target is a result, not an error.
"""

import argparse
import os
import signal
import sys
import time
import traceback
from pathlib import Path

from support.network import enter_private_network
from support.world import BINARY

from . import report
from .cases import CASES
from .settings import FULL, QUICK, Settings

CASE_DEADLINE_SECONDS = 1200


def sizes(text: str) -> tuple[int, ...]:
    counts = tuple(int(word) for word in text.split(","))
    if min(counts) < 3:
        raise argparse.ArgumentTypeError("the agent edits three files, so a project needs at least three")
    return counts


def parse() -> tuple[list[str], Settings]:
    parser = argparse.ArgumentParser(prog="bench", description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"{', '.join(CASES)} (default: all)")
    parser.add_argument("--quick", action="store_true", help="tiny sizes, only to check that the cases work")
    parser.add_argument("--sizes", type=sizes, metavar="N,N", help="how many files the generated projects have")
    parser.add_argument("--repository", type=Path, help="the real code base (default: Python's standard library)")
    parser.add_argument("--against", type=Path, metavar="BINARY", help="another build, for the case `against`")
    arguments = parser.parse_intermixed_args()
    if unknown := [name for name in arguments.cases if name not in CASES]:
        parser.error(f"there is no case `{unknown[0]}`; use {', '.join(CASES)}")
    if not BINARY.is_absolute() or not BINARY.is_file():
        parser.error(f"RUN_AGENT_BIN must be the absolute path of the binary, and is `{BINARY}`")
    settings = QUICK if arguments.quick else FULL
    repository = arguments.repository and arguments.repository.resolve()
    if "against" in arguments.cases and not arguments.against:
        parser.error("the case `against` needs --against BINARY")
    return arguments.cases or [name for name in CASES if name != "against" or arguments.against], settings._replace(
        sizes=arguments.sizes or settings.sizes,
        repository=repository,
        other_binary=arguments.against and arguments.against.resolve(),
    )


def give_up(*_: object) -> None:
    raise TimeoutError(f"the case took more than {CASE_DEADLINE_SECONDS} s")


def main() -> int:
    names, settings = parse()
    enter_private_network()
    signal.signal(signal.SIGALRM, give_up)
    caveat = " These sizes are too small to judge a target." if settings.quick else ""
    print(f"{len(os.sched_getaffinity(0))} cores, Linux {os.uname().release}. Times are medians.{caveat}\n")
    print(report.HEADER, flush=True)
    broken = False
    for name in names:
        started = time.monotonic()
        signal.alarm(CASE_DEADLINE_SECONDS)
        try:
            for row in CASES[name](settings):
                print(row, flush=True)
        except Exception:  # noqa: BLE001 - one broken case must not cost the others their figures
            traceback.print_exc()
            print(report.broken(name), flush=True)
            broken = True
        print(f"{name} took {time.monotonic() - started:.0f} s", file=sys.stderr)
    return int(broken)


if __name__ == "__main__":
    sys.exit(main())
