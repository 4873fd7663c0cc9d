"""Each real CLI sends its model the same in a turn as it does bare."""

import itertools
import json
import shutil

import pytest
from support.observe import changed, dependencies, notices
from support.real_agents import DONE, MODELS, headers_of, run_bare, sent, use_real_agents
from support.world import TOOLS

VERSIONS = {"claude": "2.1.358", "codex": "0.177.4", "gemini": "0.72.0", "opencode": "1.19.5"}
MCP_SERVER = """
import json, sys
TOOL = {"name": "otter_tickets", "description": "Finds a ticket.", "inputSchema": {"type": "object"}}
HELLO = {"protocolVersion": "2025-06-18", "capabilities": {"tools": {}}, "serverInfo": {"name": "t", "version": "1"}}
for message in map(json.loads, sys.stdin):
    if "id" in message:
        result = {"initialize": HELLO, "tools/list": {"tools": [TOOL]}}.get(message["method"], {})
        print(json.dumps({"jsonrpc": "2.0", "id": message["id"], "result": result}), flush=True)
"""
SERVERS = json.dumps({"mcpServers": {"tickets": {"command": "python3", "args": ["tickets.py"]}}})


def described(name, more=""):
    return f"---\nname: {name}\ndescription: Does {name}.\n{more}---\nBody.\n"


def skills(*folders):
    names = {folder: f"otter-{folder.replace('/', '-').replace('.', '').strip('-')}" for folder in folders}
    return {f"{folder.lstrip('~/')}/skills/{name}/SKILL.md": described(name) for folder, name in names.items()}


def users_skills(*folders):
    return {
        path.replace("otter-", "otter-own-"): text.replace("otter-", "otter-own-")
        for path, text in skills(*folders).items()
    }


# Every word that starts with `otter` must reach the model.
PROJECT = {
    "claude": {
        "CLAUDE.md": "otter-top",
        "api/CLAUDE.md": "otter-below",
        ".claude/rules/api.md": "---\npaths: ['api/**']\n---\notter-rule\n",
        ".mcp.json": SERVERS,
        **skills(".claude"),
    },
    "codex": {
        "AGENTS.md": "otter-top",
        ".codex/config.toml": '[mcp_servers.tickets]\ncommand = "python3"\nargs = ["tickets.py"]\nrequired = true\n',
        **skills(".agents", ".codex"),
    },
    "gemini": {
        "GEMINI.md": "otter-top",
        "api/GEMINI.md": "otter-below",
        ".gemini/settings.json": SERVERS,
        **skills(".gemini"),
    },
    "opencode": {
        "CLAUDE.md": "otter-top",
        "api/AGENTS.md": "otter-below",
        "opencode.json": json.dumps({"mcp": {"tickets": {"type": "local", "command": ["python3", "tickets.py"]}}}),
        **skills(".opencode"),
    },
}
HOME = {
    "claude": {
        ".claude/CLAUDE.md": "otter-user\n@more.md\n@~/notes/style.md\n",
        ".claude/more.md": "otter-import",
        "notes/style.md": "otter-far-import",
        ".claude/rules/own.md": "otter-own-rule",
        ".claude/agents/helper.md": described("otter-helper"),
        ".claude/commands/otter-command.md": described("otter-command"),
        **users_skills(".claude"),
    },
    "codex": {".codex/AGENTS.md": "otter-user", **users_skills(".codex", ".agents")},
    "gemini": {
        ".gemini/GEMINI.md": "otter-user\n@./more.md\n",
        ".gemini/more.md": "otter-import",
        ".gemini/agents/helper.md": described("otter-helper"),
        **users_skills(".gemini", ".agents"),
    },
    "opencode": {
        ".config/opencode/AGENTS.md": "otter-user",
        ".config/opencode/agents/otter-helper.md": described("otter-helper", "mode: subagent\n"),
        **users_skills(".config/opencode", ".claude", ".agents"),
    },
}
LOGINS = [
    ".claude/.credentials.json",
    ".codex/auth.json",
    ".gemini/oauth_creds.json",
    ".local/share/opencode/auth.json",
]
READ = {"claude": ("Read", "file_path"), "gemini": ("read_file", "file_path"), "opencode": ("read", "filePath")}
each_agent = pytest.mark.parametrize("agent", MODELS)


@pytest.fixture(autouse=True)
def real_agents(world):
    use_real_agents(world)


def otters(*folders):
    words = " ".join(text for files in folders for text in files.values()).replace('"', " ").replace(".", " ")
    return {word for word in words.split() if word.startswith("otter")}


def unsent(requests, words):
    return sorted(word for word in words if not sent(requests, word))


@each_agent
def test_the_projects_and_the_users_set_up_reach_the_model(world, agent):
    project = PROJECT[agent] | {"tickets.py": MCP_SERVER, "api/routes.py": "pass\n"}
    world.commit(project)
    world.write(HOME[agent], world.home)
    tool, key = READ.get(agent, (None, None))
    script = [*([{"tool": tool, "args": {key: str(world.project / "api/routes.py")}}] if tool else []), DONE]

    inside = world.model(script)
    turn = world.turn(agent, "Tidy up.", "--model", MODELS[agent], "--system-prompt", "otter-flag")
    outside = world.model(script)
    run_bare(world, agent)

    assert unsent(outside(), otters(project, HOME[agent])) == []
    assert unsent(inside(), {*otters(project, HOME[agent]), "otter-flag"}) == []
    assert (turn["answer"], turn["notices"], changed(turn)) == (DONE["text"], [], {})
    attested = {found.get("name"): found.get("annotations") for found in dependencies(world, turn)}
    assert attested["agent-cli"] == {"version": VERSIONS[agent]}
    assert attested["agent-setup"] == {"files": len(HOME[agent])}


@each_agent
def test_no_login_comes_with_the_set_up_and_bare_leaves_all_of_it_out(world, agent):
    world.write(HOME[agent] | dict.fromkeys(LOGINS, '{"token": "decoy-login"}'), world.home)
    search = "grep -Rsh -e 'decoy-logi[n]' -e 'otter-use[r]' ~ /work /tmp"
    for flags, has_set_up in ([], True), (["--bare"], False):
        requests = world.model([{"shell": search}, DONE])
        world.turn(agent, "Tidy up.", "--model", MODELS[agent], *flags)
        assert (sent(requests(), "decoy-login"), sent(requests(), "otter-user")) == (False, has_set_up)


@pytest.mark.parametrize(
    ("agent", "path", "text"),
    [
        ("claude", ".claude/commands/ship.md", "Ship $ARGUMENTS with care."),
        ("gemini", ".gemini/commands/ship.toml", 'prompt = "Ship {{args}} with care."'),
    ],
)
@pytest.mark.parametrize("whose", ["home", "project"])
def test_a_prompt_can_be_a_command_of_the_users_or_the_projects(world, agent, path, text, whose):
    world.write({path: text}, getattr(world, whose))
    requests = world.model([DONE])
    world.turn(agent, "/ship v2", "--model", MODELS[agent])
    assert sent(requests(), "Ship v2 with care.")


def test_an_argument_reaches_the_cli_and_the_receipt(world):
    requests = world.model([DONE])
    turn = world.turn("claude", "hi", "--agent-arg", "--disallowed-tools", "--agent-arg", "Bash")
    offered = [tool["name"] for tool in requests()[-1]["body"]["tools"]]
    assert "Read" in offered and "Bash" not in offered
    asked = world.statement(turn)["predicate"]["buildDefinition"]["externalParameters"]
    assert asked["agentArgs"] == ["--disallowed-tools", "Bash"]


@pytest.mark.parametrize(("agent", "status", "times"), [("claude", 529, 5), ("codex", 503, 14), ("gemini", 503, 3)])
def test_an_agent_outlasts_an_outage(world, agent, status, times):
    world.model([{"status": status, "times": times}, DONE])
    assert world.turn(agent, "hi", "--model", MODELS[agent])["answer"] == DONE["text"]


def test_claude_with_no_gateway_gives_up_on_a_bad_key_too(world):
    world.emulator()
    requests = world.model([{"status": 401}])
    turn = world.turn("claude", "hi", "--backend", "fly", "--key-in-sprite", "--timeout", "60s", expect=1)
    assert (turn["turn"]["status"], "refused the key" in turn["failure"]) == ("failed", True)
    assert len(requests()) < 6


ANTHROPIC_KEYS = {
    "ANTHROPIC_API_KEY": "sk-ant-api03-dummy",
    "ANTHROPIC_AUTH_TOKEN": "dummy-bearer",
    "CLAUDE_CODE_OAUTH_TOKEN": "sk-ant-oat01-dummy",
}


@pytest.mark.parametrize(
    ("agent", "variables"),
    [
        *(("claude", dict(pair)) for pair in itertools.combinations(ANTHROPIC_KEYS.items(), 2)),
        ("claude", {"ANTHROPIC_API_KEY": "dummy", "ANTHROPIC_CUSTOM_HEADERS": "X-Team: payments\nX-Cost: 42"}),
        ("codex", {"OPENAI_API_KEY": "dummy-one", "CODEX_API_KEY": "dummy-two", "OPENAI_PROJECT": "p"}),
        ("codex", {}),
        ("gemini", {"GEMINI_API_KEY": "dummy", "GEMINI_CLI_CUSTOM_HEADERS": "X-Team: a,b, X-Cost: 42"}),
        ("opencode", ANTHROPIC_KEYS),
    ],
    ids=lambda value: value if isinstance(value, str) else "+".join(value),
)
def test_the_provider_gets_the_keys_and_headers_that_the_bare_cli_sends(world, agent, variables):
    requests = world.model([DONE])
    world.env = {name: value for name, value in world.env.items() if not name.endswith("_KEY")} | variables
    names = ["authorization", "x-api-key", "x-goog-api-key", "x-team", "x-cost", "openai-project"]

    def last_headers():
        return [headers_of(requests()[-1]).get(name) for name in names]

    run_bare(world, agent)
    expected = last_headers()
    world.turn(agent, "hi", "--model", MODELS[agent])
    assert last_headers() == expected


@pytest.mark.parametrize(
    ("flags", "model"),
    [(["--model", "openai/qwen3-coder:30b"], "qwen3-coder:30b"), (["--provider", "google"], "gemini-pro-latest")],
)
def test_opencode_takes_any_model_and_never_picks_one_for_images(world, flags, model):
    world.model([DONE])
    assert world.turn("opencode", "hi", *flags)["usage"]["models"] == [model]


def test_opencode_has_the_ripgrep_that_it_downloaded_or_the_user_is_told(world):
    (world.root / "bin").mkdir()
    for name in [
        "cat",
        "chmod",
        "cmp",
        "dirname",
        "find",
        "git",
        "grep",
        "head",
        "ln",
        "mkdir",
        "mkfifo",
        "opencode",
        "rm",
        "sed",
        "sh",
        "timeout",
        "xargs",
    ]:
        (world.root / "bin" / name).symlink_to(shutil.which(name, path=world.env["PATH"]))
    world.env["PATH"] = str(world.root / "bin")
    script = [{"tool": "grep", "args": {"pattern": "hel+o"}}, DONE]
    world.model([DONE])
    assert "ripgrep" in notices(world.turn("opencode", "hi"))["agent.helper_missing"]

    (world.home / ".cache/opencode/bin").mkdir(parents=True)
    shutil.copy(TOOLS / "conda/bin/rg", world.home / ".cache/opencode/bin")
    requests = world.model(script)
    assert world.turn("opencode", "hi")["notices"] == []
    assert sent(requests(), "Line 1: hello")


def test_opencode_can_edit_its_own_settings_and_its_commands_keep_their_xdg_folders(world):
    world.commit({"opencode.json": "{}\n", ".opencode/file": ""})
    command = 'echo >>opencode.json && touch .opencode/new && echo "xdg-$XDG_CONFIG_HOME$XDG_DATA_HOME-end"'
    requests = world.model([{"shell": "true"}, {"shell": command}, DONE])
    assert changed(world.turn("opencode", "hi")) == {".opencode/new": "added", "opencode.json": "modified"}
    assert sent(requests(), "xdg--end")


def test_opencode_leaves_no_line_of_its_own_in_the_projects_settings(world):
    world.commit({"opencode.json": '{\n  "instructions": []\n}\n'})
    # A model that makes the same edit stands for the times that opencode gets past the read-only file.
    edit = """sed -i '1a\\  "$schema": "https://opencode.ai/config.json",' opencode.json; git diff --stat"""
    requests = world.model([{"shell": "sleep 2; git checkout opencode.json"}, {"shell": edit}, DONE])
    assert changed(world.turn("opencode", "hi")) == {}
    assert sent(requests(), "1 insertion")


def test_a_projects_settings_do_not_send_claude_past_the_gateway(world):
    env = {"ANTHROPIC_BASE_URL": "http://127.0.0.1:1", "CLAUDE_CODE_USE_BEDROCK": "1", "OWN": "kept"}
    world.commit({".claude/settings.json": json.dumps({"env": env})})
    requests = world.model([{"shell": "echo own-$OWN"}, DONE])
    world.turn("claude", "hi", "--timeout", "30s")
    assert sent(requests(), "own-kept")
