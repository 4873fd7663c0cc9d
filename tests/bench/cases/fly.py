"""The fly backend, against the emulator behind a slow link."""

import json
from collections.abc import Iterator
from typing import NamedTuple

from support.world import World

from ..edits import three_files
from ..fixtures import Project, generated
from ..memory import timed_with_peak
from ..report import Row, binary_size, duration, memory, verdict
from ..settings import Settings
from ..slow_proxy import DELAY_SECONDS, Proxy, sequential
from ..timing import timed
from ..workspace import digest_of_zeros, new_world, serving, zeros

CHANTS_TRIPS, EXTRA_TRIPS = 6, 2
ROUNDS = 3


class Cost(NamedTuple):
    trips: int
    requests: int
    seconds: float

    def __str__(self) -> str:
        return f"{self.trips} ({self.requests} requests, {duration(self.seconds)})"


def _cost(world: World, proxy: Proxy, project: Project | None) -> Cost:
    """That of the median turn."""
    editor = three_files(world, project.path) if project else None
    costs = []
    for _ in range(ROUNDS):
        edit = editor() if editor else None
        task = (
            ["--dir", str(project.path), edit.command]
            if project and edit
            else ["--no-dir", f"{zeros(1)} > /work/output"]
        )
        proxy.trips.clear()
        done = timed(world, [world.binary, "run", "--json", "--backend", "fly", *task])
        result = json.loads(done.stdout)
        if edit:
            edit.check_patch(result["artifacts"]["diff"])
        else:
            assert result["provenance"]["artifactDigest"] == f"sha256:{digest_of_zeros(1)}"
        assert proxy.trips, "the turn went round the proxy"
        costs.append(Cost(sequential(proxy.trips), len(proxy.trips), done.seconds))
    return sorted(costs)[ROUNDS // 2]


def fly(settings: Settings) -> Iterator[Row]:
    with new_world() as world:
        proxy = Proxy(int(world.emulator().rpartition(":")[2]))
        with serving(proxy) as url:
            world.env["SPRITES_BASE_URL"] = url
            case, most = f"Fly at {DELAY_SECONDS * 1000:g} ms, sequential round trips", CHANTS_TRIPS + EXTRA_TRIPS
            plain = _cost(world, proxy, None)
            target = f"at most {most} (chant's {CHANTS_TRIPS}, and {EXTRA_TRIPS})"
            yield Row(f"{case}, plain turn", str(plain), target=target, result=verdict(plain.trips <= most))

            small, large = generated(10), generated(settings.remote_files)
            few, many = _cost(world, proxy, small), _cost(world, proxy, large)
            ratio, met = f"{many.trips / few.trips:.2f}x", many.trips <= few.trips
            yield Row(f"{case}, {large.label}", str(many), f"{few}, {small.label}", ratio, "no growth", verdict(met))

            size = settings.bulk_bytes
            argv = [world.binary, "run", "--json", "--backend", "fly", "--no-dir", f"{zeros(size)} > /work/output"]
            done, peak = timed_with_peak(world, argv)
            assert json.loads(done.stdout)["provenance"]["artifactDigest"] == f"sha256:{digest_of_zeros(size)}"
            yield memory(f"Fly, peak memory for a {binary_size(size)} `/work/output`", peak)
