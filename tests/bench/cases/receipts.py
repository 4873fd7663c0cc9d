"""Making and checking attestations, beside in-toto and cosign."""

import json
from collections.abc import Iterator
from pathlib import Path

from support.world import World

from ..edits import our_turn, three_files
from ..fixtures import projects
from ..report import Row, race
from ..scripts import kept_worktree
from ..settings import Settings
from ..timing import Medians, compare_warm, timed
from ..workspace import new_world, receipt, tool

COSIGN = "`cosign verify-blob-attestation`"


def attest(settings: Settings) -> Iterator[Row]:
    for project in projects(settings, most_files=20_000):
        yield race(f"Attesting a command, {project.label}", _attest(settings, project.path), "`in-toto-run`", 10)


def _attest(settings: Settings, project: Path) -> Medians:
    with new_world() as world, kept_worktree(settings, world, project) as worktree:
        editor, key = three_files(world, project), world.root / "key.pem"
        world.call([tool("openssl"), "genpkey", "-algorithm", "EC", "-pkeyopt", "ec_paramgen_curve:P-256", "-out", key])
        in_toto = [
            tool("in-toto-run"),
            "-n",
            "edit",
            "--signing-key",
            str(key),
            "-d",
            str(world.root),
            "-m",
            ".",
            "-p",
            ".",
        ]

        def theirs() -> float:
            edit = editor()
            seconds = timed(world, [*in_toto, "--", "sh", "-c", edit.command], cwd=worktree).seconds
            (path,) = world.root.glob("edit.*.link")
            link = json.loads(path.read_text())
            before, after = link["signed"]["materials"], link["signed"]["products"]
            assert link["signatures"] and {name for name in after if after[name] != before[name]} == set(edit.paths)
            return seconds

        medians = compare_warm(settings, lambda: our_turn(world, project, editor()), theirs)
        world.cli("verify", cwd=project)
        return medians


def verify(settings: Settings) -> Iterator[Row]:
    with new_world() as world:
        medians = _verify(settings, world, world.cli("run", "--json", "echo more >> README.md").stdout)
        yield race("Verifying a receipt", medians, COSIGN, 2)
    # Only we check `tree.json`, which lists every file of the project.
    for project in projects(settings, most_files=20_000):
        with new_world() as world:
            agent = three_files(world, project.path)().command
            medians = _verify(settings, world, world.cli("run", "--json", agent, cwd=project.path).stdout)
            yield race(f"Verifying a receipt, {project.label}", medians, COSIGN, 2)


def _verify(settings: Settings, world: World, result: str) -> Medians:
    key = world.root / "key.pub"
    key.write_text(world.cli("key").stdout)
    with receipt(world, result) as folder:
        ours = [world.binary, "verify", folder, "--key", key]
        cosign = [tool("cosign"), "verify-blob-attestation", "--key", key, "--bundle", folder / "turn.sigstore.json"]
        cosign += ["--type", "slsaprovenance1", "--insecure-ignore-tlog", folder / "changes.patch"]
        medians = compare_warm(settings, lambda: timed(world, ours).seconds, lambda: timed(world, cosign).seconds)
        (folder / "changes.patch").write_text("another patch\n")
        for argv in (ours, cosign):
            world.call(argv, expect=1)
    return medians
