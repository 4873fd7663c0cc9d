"""The real agent CLIs, through the product, against the scripted model."""

import base64
import hashlib
import json
import secrets

import pytest
from support.real_agents import MODELS, search_for, sent, use_real_agents
from support.world import REPOSITORY

PNG = "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mP8z8BQDwAEhQGAhKmMIQAAAABJRU5ErkJggg=="
KEY = f"dummy-{secrets.token_hex(12)}"
INSTRUCTIONS = {"claude": "CLAUDE.md", "codex": "AGENTS.md", "gemini": "GEMINI.md", "opencode": "AGENTS.md"}
ARTIFACT_TOOL = {
    "claude": {"tool": "mcp__artifact__Artifact"},
    "codex": {"tool": "Artifact", "namespace": "mcp__artifact"},
    "gemini": {"tool": "mcp_artifact_Artifact"},
    "opencode": {"tool": "artifact_Artifact"},
}
each_agent = pytest.mark.parametrize("agent", MODELS)


@pytest.fixture(autouse=True)
def pinned_clis(world):
    use_real_agents(world)
    (world.root / "image.png").write_bytes(base64.b64decode(PNG))
    (world.root / "host.json").write_text(json.dumps({"storageDir": str(world.root / "artifacts")}))


def artifact(agent, **arguments):
    """The steps of one call. Claude is told only the tool's name, and must load it first."""
    load = {"tool": "ToolSearch", "args": {"query": f"select:{ARTIFACT_TOOL[agent]['tool']}"}}
    return [*([load] if agent == "claude" else []), {**ARTIFACT_TOOL[agent], "args": arguments}]


def changed(world, turn):
    rows = world.git("apply", "--numstat", input=world.cli("diff", turn["id"]).stdout).splitlines()
    return sorted(row.split("\t")[2] for row in rows)


def assert_usage_is_what_the_mock_sent(world, turn, requests):
    count = sum("count" not in request["path"].lower() for request in requests)
    seen = world.observed(turn, "model-calls")
    assert (seen["requests"], seen["inputTokens"], seen["outputTokens"]) == (count, 100 * count, 20 * count)


def assert_not_in_store(world, key):
    world.call(["grep", "-rlaF", key, world.store], expect=1)


@each_agent
def test_an_agent_edits_runs_and_publishes_and_a_later_turn_reads_it(world, agent):
    world.commit({INSTRUCTIONS[agent]: "Project rule 7391.\n", "README.md": "Unread text 5512.\n"})
    requests = world.model(
        [
            {"write": {"path": "/work/project/report.md", "content": "Finding 8264.\n"}},
            {"shell": f"echo $((6 * 7)) > shell.txt; {search_for(KEY)}"},
            *artifact(agent, action="publish", name="report", path="report.md"),
            {"text": "All done."},
        ],
        KEY,
    )
    options = ["--model", MODELS[agent], "--artifact-host", world.root / "host.json"]
    prompt = '/init say "hi" & keep $HOME'
    turn = world.turn(agent, prompt, "--system-prompt", 'House "rule" 4420.', "--keep-transcript", *options)

    assert (turn["turn"]["status"], turn["answer"], turn["notices"]) == ("completed", "All done.", [])
    assert changed(world, turn) == ["report.md", "shell.txt"]
    assert "+42\n" in turn["artifacts"]["diff"]
    for text in (prompt, 'House "rule" 4420.', "Project rule 7391.", "key-found-in-0-files"):
        assert sent(requests(), text), text
    assert all(KEY in str(request["headers"]) for request in requests())
    assert_not_in_store(world, KEY)
    assert_usage_is_what_the_mock_sent(world, turn, requests())
    assert world.observed(turn, "model-calls")["models"] == [MODELS[agent].split("/")[-1]]
    digest = "sha256:" + hashlib.sha256(b"Finding 8264.\n").hexdigest()
    assert {"path": "artifacts/report", "digest": digest} in turn["artifacts"]["files"]
    assert world.git("status", "--porcelain") == ""

    requests = world.model([*artifact(agent, action="read", name="report"), {"text": "Read it."}], KEY)
    prompt = "Compare @README.md with the image"
    turn = world.turn(agent, prompt, "--image", world.root / "image.png", *options)

    assert (turn["answer"], turn["notices"], turn["changes"]["files"]) == ("Read it.", [], [])
    for text in (prompt, PNG, "Finding 8264.", "Project rule 7391."):
        assert sent(requests(), text), text
    assert not sent(requests(), "Unread text 5512.")
    assert_usage_is_what_the_mock_sent(world, turn, requests())


@each_agent
def test_an_agent_in_a_subfolder_writes_anywhere_in_the_sprite_until_its_budget_ends(world, agent):
    world.commit({INSTRUCTIONS[agent]: "Project rule 7391.\n", "sub/file": "", ".opencode/file": ""})
    writes = [{"write": {"path": path, "content": "text\n"}} for path in ("/work/project/top.txt", "/work/output")]
    requests = world.model([*writes, {"text": "Never sent."}], KEY)
    system_prompt = "Ask @team about @README.md"
    options = ["--model", MODELS[agent], "--system-prompt", system_prompt, "--max-requests", "2"]
    turn = world.turn(agent, "hi", *options, cwd=world.project / "sub", expect=124)

    assert world.observed(turn, "interruption") == {"reason": "request-budget"}
    assert [file["path"] for file in turn["artifacts"]["files"]] == ["/work/output"]
    assert (changed(world, turn), turn["notices"], len(requests())) == (["top.txt"], [], 2)
    assert sent(requests(), "Project rule 7391.") and sent(requests(), system_prompt)


def test_claude_edits_a_clone_of_this_repository_from_a_200_kb_prompt(world):
    clone = world.root / "clone"
    world.git("-c", "safe.directory=*", "clone", "-q", REPOSITORY, clone)
    requests = world.model(
        [
            {"write": {"path": "/work/project/NOTE.md", "content": "note\n"}},
            {"shell": f"git log -1 --format='# %H' >> Cargo.toml; {search_for(KEY)}"},
            {"text": "Edited."},
        ],
        KEY,
    )
    prompt = "- fix the bug\n" + "".join(f'line {n}: "é" $HOME `x` \\n\n' for n in range(8000)) + "end"
    assert len(prompt) > 200_000
    turn = world.turn("claude", "--prompt-file", "-", input=prompt, cwd=clone)

    assert (turn["answer"], turn["notices"]) == ("Edited.", [])
    assert sent(requests(), prompt) and sent(requests(), "key-found-in-0-files")
    assert changed(world, turn) == ["Cargo.toml", "NOTE.md"]
    assert f"+# {world.git('rev-parse', 'HEAD', cwd=clone)}" in turn["artifacts"]["diff"]
    assert world.git("status", "--porcelain", cwd=clone) == ""
    assert_not_in_store(world, KEY)


@pytest.mark.parametrize(
    "agent, options",
    [*((agent, []) for agent in MODELS), ("gemini", ["--image", "../image.png"])],
    ids=[*MODELS, "gemini-acp"],
)
def test_a_bad_key_fails_the_turn_without_a_storm_of_retries(world, agent, options):
    requests = world.model([{"status": 401, "message": f"Incorrect key {KEY}"}], KEY)
    # A CLI that went on retrying would be `interrupted`.
    ran = world.cli("run", "--json", agent, "hi", "--timeout", "100s", *options, expect=1)
    assert json.loads(ran.stdout)["turn"]["status"] == "failed"
    assert 1 <= len(requests()) <= (6 if agent == "codex" else 4)
    assert "Incorrect key" in ran.stdout + ran.stderr
    assert KEY not in ran.stdout + ran.stderr
    assert_not_in_store(world, KEY)


@pytest.mark.parametrize(
    "agent, key, options",
    [
        ("codex", "OPENAI_API_KEY", []),
        ("gemini", "GEMINI_API_KEY", []),
        ("opencode", "OPENAI_API_KEY", ["--model", "openai/gpt-5.5"]),
        ("opencode", "GEMINI_API_KEY", ["--model", "google/gemini-2.5-pro"]),
        ("opencode", "ANTHROPIC_API_KEY", []),
    ],
)
def test_one_providers_key_is_enough(world, agent, key, options):
    requests = world.model([{"shell": "echo ran > shell.txt"}, {"text": "Done."}], KEY)
    world.env = {name: value for name, value in world.env.items() if name == key or value != KEY}
    turn = world.turn(agent, "hi", *options)
    assert (turn["answer"], turn["notices"], changed(world, turn)) == ("Done.", [], ["shell.txt"])
    assert_usage_is_what_the_mock_sent(world, turn, requests())


def test_claude_works_with_a_subscription_token(world):
    token = f"sk-ant-oat01-{KEY}"
    requests = world.model([{"shell": search_for(token)}, {"text": "Done."}])
    del world.env["ANTHROPIC_API_KEY"]
    turn = world.turn("claude", "hi", env={"CLAUDE_CODE_OAUTH_TOKEN": token})
    assert (turn["answer"], turn["notices"]) == ("Done.", [])
    assert sent(requests(), "key-found-in-0-files")
    for request in requests():
        headers = {name.lower(): value for name, value in request["headers"].items()}
        assert headers["authorization"] == f"Bearer {token}"
        assert "oauth-" in headers["anthropic-beta"] and "x-api-key" not in headers


@each_agent
def test_an_agent_works_and_publishes_on_fly(world, agent):
    world.emulator()
    requests = world.model(
        [
            {"shell": "echo report > report.md"},
            *artifact(agent, action="publish", name="report", path="report.md"),
            {"text": "Done."},
        ],
        KEY,
    )
    host = ["--artifact-host", world.root / "host.json"]
    turn = world.turn(agent, "hi", "--backend", "fly", "--model", MODELS[agent], "--image", "../image.png", *host)
    assert (turn["answer"], changed(world, turn)) == ("Done.", ["report.md"])
    assert sent(requests(), PNG)
    assert_usage_is_what_the_mock_sent(world, turn, requests())
    assert world.cli("artifact", "get", "report", *host).stdout == "report\n"
    assert_not_in_store(world, KEY)


@pytest.mark.parametrize(
    "script",
    [
        [{"tool": "read_file", "args": {"file_path": "README.md"}}],
        [{"shell": "seq 2000", "usage": {"promptTokenCount": 1_048_500}}, {"text": "Done."}],
    ],
    ids=["in a loop", "with a full context"],
)
def test_gemini_has_failed_when_it_gives_up(world, script):
    requests = world.model(script)
    turn = world.turn("gemini", "Tidy up.", "--model", MODELS["gemini"], expect=1)
    assert requests() and (turn["turn"]["status"], turn["turn"]["exitCode"]) == ("failed", 0)


@pytest.mark.parametrize(("agent", "model"), [*MODELS.items(), ("codex", None), ("opencode", "openai/gpt-5")])
def test_the_gateway_takes_nothing_out_of_an_agents_ordinary_requests(world, agent, model):
    world.git("remote", "add", "origin", "https://git.example/app.git")
    world.model([{"shell": "echo https://example.invalid/page"}, {"text": "Done."}])
    turn = world.turn(agent, "https://example.invalid/task", *(["--model", model] if model else []))
    assert turn["answer"] == "Done."
    assert world.observed(turn, "model-calls").items() >= {"providerTools": "closed", "removed": []}.items()
