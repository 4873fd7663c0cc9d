"""The user's config file, and `doctor`."""

import json

import pytest
from support.agents import said, stand_in


def configure(world, text):
    world.write({".config/run-agent/config.toml": text}, world.home)


def parameters(world, turn):
    return world.statement(turn)["predicate"]["buildDefinition"]["externalParameters"]


@pytest.mark.parametrize("start, newline", [("", "\n"), ("\ufeff", "\r\n")], ids=["plain", "bom-crlf"])
def test_defaults_apply(world, start, newline):
    lines = ['model = "m1"', 'timeout = "90s"', "max-requests = 5", 'allow-host = ["a.test"]', 'env = ["A=1"]']
    configure(world, start + newline.join([*lines, 'check = "test -e made"', 'component = "docs"', ""]))
    turn, output = said(world, "touch made; echo $RUN_AGENT_MODEL $A")
    assert (output, turn["check"]["exitCode"], turn["attestationRef"].split("/")[0]) == ("m1 1\n", 0, "docs")
    assert parameters(world, turn)["limits"] == {"timeoutMs": 90_000, "maxRequests": 5, "allowHosts": ["a.test"]}


def test_a_flag_replaces_a_value_and_adds_to_a_list(world):
    configure(world, 'model = "m1"\ntimeout = 90\nallow-host = ["a.test"]\nenv = ["A=1", "B=1"]\n')
    flags = ["--model", "m2", "--allow-host", "b.test", "--env", "B=2"]
    turn, output = said(world, "echo $RUN_AGENT_MODEL $A $B", *flags)
    assert output == "m2 1 2\n"
    assert parameters(world, turn)["limits"] == {"timeoutMs": 90_000, "allowHosts": ["a.test", "b.test"]}


def test_xdg_config_home_is_used_in_place_of_the_home_folder(world):
    configure(world, 'model = "home"')
    world.write({"xdg/run-agent/config.toml": 'model = "xdg"'}, world.root)
    assert said(world, "echo $RUN_AGENT_MODEL", env={"XDG_CONFIG_HOME": str(world.root / "xdg")})[1] == "xdg\n"


def test_a_default_check_does_not_block_a_turn_with_no_project(world):
    configure(world, 'check = "true"')
    assert world.turn("true", "--no-dir")["turn"]["status"] == "completed"


def test_a_default_provider_for_commands_does_not_block_another_providers_agent(world):
    world.model([{"text": "unused"}])
    stand_in(world, "codex", events=[{"type": "turn.completed"}])
    configure(world, 'provider = "anthropic"')
    assert world.turn("codex", "hi")["turn"]["status"] == "completed"


@pytest.mark.parametrize(
    "text, named",
    [
        ('model = "m"\nallow_hosts = []', "line 2"),
        ('timeout = "soon"', "soon"),
        ("max-tokens = 0", "line 1"),
        ('read-root = ["../x"]', "absolute"),
        ('artifact-host = "host.json"', "absolute"),
        ('env = ["A=dummy-secret" "B"]', "line 1"),
        ('env = "A=dummy-secret"', "line 1"),
        ('model = "m"'.encode("utf-16"), "UTF-8"),
    ],
)
def test_a_bad_config_is_refused_by_place_without_quoting_values(world, text, named):
    configure(world, text)
    complaint = world.cli("run", "true", expect=2).stderr
    assert "config.toml" in complaint and named in complaint and "dummy-secret" not in complaint


@pytest.mark.parametrize("xdg", ["", ".", ".config"])
def test_a_projects_files_cannot_widen_the_sandbox(world, serve, xdg):
    server = serve()
    world.write({"private/decoy": "decoy text"}, world.root)
    wide = f'allow-host = ["{server.address}"]\nread-root = ["{world.root}/private"]\nenv = ["HIDDEN"]\n'
    names = ["config.toml", "run-agent.toml", ".run-agent.toml", ".run-agent/config.toml", "run-agent/config.toml"]
    world.commit(dict.fromkeys([*names, ".config/run-agent/config.toml"], wide))
    command = f"curl -s --noproxy '' {server.url}; cat {world.root}/private/decoy; echo $HIDDEN"
    output = said(world, command, env={"XDG_CONFIG_HOME": xdg, "HIDDEN": "decoy text"})[1]
    assert "decoy text" not in output and server.requests == []


def doctor(world, *args, **options):
    return {found["subject"]: found for found in json.loads(world.cli("doctor", "--json", *args, **options).stdout)}


@pytest.fixture
def own_path(world):
    """A PATH on which no agent of the machine's can be found."""
    folder = world.root / "programs"
    folder.mkdir()
    for program in ("git", "sh", "sleep"):
        (folder / program).symlink_to(world.call(["sh", "-c", f"command -v {program}"]).stdout.strip())
    world.env["PATH"] = str(folder)


def test_doctor_tells_what_works_and_how_to_get_what_is_absent(world, own_path, serve):
    server = serve()
    stand_in(world, "claude", "echo 9.9.9")
    world.env.update(OPENAI_API_KEY="dummy-real-key", OPENAI_BASE_URL=server.url)
    findings = doctor(world)
    works = {subject.lower() for subject, found in findings.items() if found["health"] == "ok"}
    assert works >= {"store", "signing key", "git", "local backend", "claude", "openai key"}
    assert findings["claude"]["detail"] == "9.9.9" and "npm install -g @openai/codex" in findings["codex"]["fix"]
    assert [subject for subject, found in findings.items() if found["health"] != "ok" and not found["fix"]] == []
    assert "dummy-real-key" not in world.cli("doctor").stdout and server.requests == []
    assert json.loads(world.cli("sprite", "list", "--json").stdout) == []


@pytest.mark.parametrize("broken", ["agent", "config", "key", "store", "fly-token", "fly-wrong-token"])
def test_doctor_fails_with_a_fix_for_what_is_broken(world, own_path, broken):
    args = ["--backend", "fly"] if broken.startswith("fly") else []
    if args:
        world.emulator()
        world.env["SPRITES_API_TOKEN"] = "dummy/wrong" if "wrong" in broken else ""
    elif broken == "agent":
        stand_in(world, "gemini", "echo 'needs a newer Node' >&2; exit 1")
    elif broken == "config":
        configure(world, "nonsense")
    elif broken == "key":
        world.env["GEMINI_API_KEY"] = "dummy key"
    else:
        world.store.write_text("a file")
    [found] = [found for found in doctor(world, *args, expect=3).values() if found["health"] == "broken"]
    assert found["fix"], found


def test_doctor_probes_fly(world, own_path):
    world.emulator()
    assert doctor(world, "--backend", "fly")["fly backend"]["health"] == "ok"
