"""What a turn adds to a real agent, with a model that answers at once."""

import json
import time
from collections.abc import Iterator

from support.real_agents import DONE, MODELS, run_bare, use_real_agents

from ..report import Row, race
from ..settings import Settings
from ..timing import compare_warm, timed
from ..workspace import new_world


def _skills(count: int) -> dict[str, str]:
    """Each has five files of 10 kB."""
    files = {}
    for number in range(count):
        folder, body = f".claude/skills/skill-{number}", f"Step {number} of the work.\n" * 500
        files[f"{folder}/SKILL.md"] = f"---\nname: skill-{number}\ndescription: Does job {number}.\n---\n{body}"
        files |= {f"{folder}/reference-{part}.md": body for part in range(4)}
    return files


def _beside_the_bare_cli(settings: Settings, agent: str, skills: int) -> Row:
    with new_world() as world:
        use_real_agents(world)
        world.write(_skills(skills), world.home)
        world.model([DONE])

        def ours() -> float:
            done = timed(world, [world.binary, "run", "--json", agent, "Tidy up.", "--model", MODELS[agent]])
            assert json.loads(done.stdout)["answer"] == DONE["text"]
            return done.seconds

        def bare() -> float:
            started = time.perf_counter()
            run_bare(world, agent, timeout=None)
            return time.perf_counter() - started

        medians = compare_warm(settings, ours, bare)
    name = f"`{agent}` answers once" + (f", with {skills} skills of yours" if skills else "")
    return race(name, medians, "the bare CLI")


def agents(settings: Settings) -> Iterator[Row]:
    for agent in MODELS:
        yield _beside_the_bare_cli(settings, agent, 0)
    yield _beside_the_bare_cli(settings, "claude", settings.usual_files // 5)
