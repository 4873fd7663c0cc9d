"""Large outputs and artifacts, on the local backend."""

import json
import shlex
from collections.abc import Iterator
from statistics import median

from ..memory import timed_with_peak
from ..report import Row, binary_size, memory, race
from ..settings import Settings
from ..timing import Medians, compare, timed
from ..workspace import digest_of_zeros, new_world, receipt, remove, tool, zeros


def output(settings: Settings) -> Iterator[Row]:
    agent, digest = zeros(settings.bulk_bytes), digest_of_zeros(settings.bulk_bytes)
    peaks: list[int] = []
    with new_world() as world:

        def ours() -> float:
            done, peak = timed_with_peak(world, [world.binary, "run", "--json", "--no-dir", agent])
            peaks.append(peak)
            with receipt(world, done.stdout) as folder:
                assert digest in (folder / "transcript.json").read_text()
            return done.seconds

        def theirs() -> float:
            done = timed(world, ["sh", "-c", f"{agent} | {shlex.quote(tool('openssl'))} dgst -sha256"])
            assert digest in done.stdout
            return done.seconds

        medians = compare(settings, ours, theirs)
    case = f"{binary_size(settings.bulk_bytes)} of output"
    yield race(case, medians, "`openssl dgst -sha256`", 1 / 1.25)
    yield memory(f"{case}, peak memory", max(peaks))


def _stopwatch(size: int, command: str) -> str:
    """A script that makes the file `big`, runs `command`, and ends its output with the command's nanoseconds."""
    return f"{zeros(size)} > big && sync big && start=$(date +%s%N) && {command} && echo $(($(date +%s%N) - start)) && rm big"


def publish(settings: Settings) -> Iterator[Row]:
    size, digest = settings.bulk_bytes, digest_of_zeros(settings.bulk_bytes)
    parameters = {"name": "Artifact", "arguments": {"action": "publish", "name": "big", "path": "big"}}
    call = json.dumps({"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": parameters})
    send = f'echo {shlex.quote(call)} | sh -c "$RUN_AGENT_ARTIFACT_TOOL"'
    agent = f"{{ {_stopwatch(size, send)}; }} > /work/output"
    peaks: list[int] = []
    our_totals: list[float] = []
    their_totals: list[float] = []
    with new_world() as world:
        storage, declaration = world.root / "artifacts", world.root / "host.json"
        declaration.write_text(json.dumps({"storageDir": str(storage)}))

        def ours() -> float:
            argv = [world.binary, "run", "--json", "--artifact-host", declaration, agent]
            done, peak = timed_with_peak(world, argv)
            peaks.append(peak)
            our_totals.append(done.seconds)
            with receipt(world, done.stdout) as folder:
                reply, nanoseconds = (folder / "output").read_text().splitlines()
                assert digest in reply, reply
                assert (folder / "artifacts/big").stat().st_size == size
            # A store that had these bytes already would have less to do.
            remove(world, storage)
            remove(world, world.store)
            return int(nanoseconds) / 1e9

        def theirs() -> float:
            done = timed(world, ["sh", "-c", _stopwatch(size, "cp big copy && sha256sum copy")])
            their_totals.append(done.seconds)
            reply, nanoseconds = done.stdout.splitlines()
            assert digest in reply, reply
            remove(world, world.project / "copy")
            return int(nanoseconds) / 1e9

        medians = compare(settings, ours, theirs)
    case, alternative = f"Publishing {binary_size(size)}", "`cp` and `sha256sum`"
    yield race(f"{case}, the tool call", medians, alternative, 1)
    yield race(
        f"{case}, the turn that also makes the file", Medians(median(our_totals), median(their_totals)), alternative
    )
    yield memory(f"{case}, peak memory", max(peaks))
