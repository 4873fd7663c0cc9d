"""The user's own set-up in a turn, with a stand-in for the CLI. What is taken is tested beside its code."""

import hashlib

import pytest
from support.agents import notices, output_of, said, stand_in
from support.observe import dependencies, in_sprite

SUCCESS = [{"type": "result", "subtype": "success", "is_error": False, "result": "Done."}]
FILES = {".claude/CLAUDE.md": "Be brief.\n", ".claude/skills/s/run": "#!/bin/sh\necho skilled\n"}
SCRIPT = """[ "$1" != --version ] || exec echo 'Claude 9.8.7 (beta)'
exec 3>&1 >/work/output 2>/dev/null
~/.claude/skills/s/run; echo more >>~/.claude/CLAUDE.md; cat ~/.claude/CLAUDE.md; exec >&3"""


@pytest.fixture(autouse=True)
def set_up(world, serve):
    world.env.update(ANTHROPIC_BASE_URL=serve().url, ANTHROPIC_API_KEY="dummy-real-key")
    world.write(FILES, world.home)
    (world.home / ".claude/skills/s/run").chmod(0o755)
    stand_in(world, "claude", SCRIPT, SUCCESS)


def attested(world, turn):
    return {found.get("name"): found for found in dependencies(world, turn)}


@pytest.mark.parametrize("backend", ["local", "fly"])
def test_it_is_read_only_at_its_usual_path_and_a_stranger_can_work_out_its_digest(world, backend):
    world.emulator()
    turn = world.turn("claude", "hi", "--backend", backend)
    assert output_of(world, turn) == "skilled\nBe brief.\n"
    listing = world.call(["sha256sum", *sorted(FILES)], cwd=world.home, text=False).stdout
    assert attested(world, turn)["agent-setup"]["digest"] == {"sha256": hashlib.sha256(listing).hexdigest()}
    assert attested(world, turn)["agent-cli"]["annotations"] == {"version": "9.8.7"}


def test_none_of_it_reaches_a_check_a_command_or_a_later_bare_turn(world):
    world.cli("sprite", "create", "box")
    world.turn("claude", "hi", "--sprite", "box", "--check", "! cat ~/.claude/CLAUDE.md")
    turn = world.turn("claude", "hi", "--sprite", "box", "--bare")
    assert "skilled" not in output_of(world, turn) and "Be brief" not in output_of(world, turn)
    assert "agent-setup" not in attested(world, turn)
    assert said(world, "ls -A ~")[1] == ""


def test_what_is_left_out_is_named_and_a_dry_run_says_why(world):
    world.write({".claude/skills/s/.env": "A=b\n"}, world.home)
    assert "skills/s/.env" in notices(world.turn("claude", "hi"))["agent.setup_left_out"]
    rows = [row.split()[:2] for row in world.cli("run", "claude", "hi", "--dry-run").stdout.splitlines()]
    assert ["filtered", f"{world.home}/.claude/skills"] in rows
    assert ["hidden", f"{world.home}/.claude/skills/s/.env"] in rows


def test_a_command_finds_its_arguments_as_they_were_given(world):
    assert said(world, 'printf "%s|" "$@"', "--agent-arg", "--a b", "--agent-arg", "$(x)")[1] == "--a b|$(x)|"


def test_a_named_sprite_is_left_with_no_link_and_what_it_has_of_its_own_is_attested(world):
    world.cli("sprite", "create", "box")
    world.turn("claude", "hi", "--sprite", "box")
    in_sprite(world, "box", "mkdir ~/.claude/skills; test ! -L ~/.claude/CLAUDE.md")
    turn = world.turn("claude", "hi", "--sprite", "box")
    assert attested(world, turn)["agent-setup"]["annotations"]["shadowed"] == [".claude/skills"]
    assert "~/.claude/skills" in notices(turn)["agent.setup_shadowed"]


def test_a_long_argument_is_attested_only_by_its_digest(world):
    settings = '{"token": "dummy-0123456789"}'
    words = ["--a-flag-with-a-long-name", "-n=1", f"--settings={settings}", settings]
    turn = world.turn("claude", "hi", *(f"--agent-arg={word}" for word in words))
    digest = f"sha256:{hashlib.sha256(settings.encode()).hexdigest()}"
    asked = world.statement(turn)["predicate"]["buildDefinition"]["externalParameters"]
    assert asked["agentArgs"] == [*words[:2], f"--settings={digest}", digest]
