"""The real agent CLIs, run bare or in a turn, and what their model is sent."""

import json

from support.world import NODE, TOOLS

DONE = {"text": "All done."}
MODELS = {
    "claude": "claude-sonnet-4-5",
    "codex": "mock-model",
    "gemini": "gemini-2.5-pro",
    "opencode": "anthropic/claude-sonnet-4-5",
}
# How a user runs each with no terminal, on a machine that reaches only the model.
BARE = {
    "claude": "IS_SANDBOX=1 CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC=1 claude -p --dangerously-skip-permissions",
    "codex": "codex exec --dangerously-bypass-approvals-and-sandbox -c openai_base_url=$OPENAI_BASE_URL"
    " -c features.plugins=false -c analytics.enabled=false",
    "gemini": "GEMINI_CLI_TRUST_WORKSPACE=true GEMINI_CLI_NO_RELAUNCH=true gemini --approval-mode=yolo",
    "opencode": "ANTHROPIC_BASE_URL=$ANTHROPIC_BASE_URL/v1 OPENCODE_DISABLE_MODELS_FETCH=1 npm_config_offline=true"
    " opencode run --pure --auto --title turn",
}
GEMINI_LOGIN = {
    "security": {"auth": {"selectedType": "gemini-api-key"}},
    "privacy": {"usageStatisticsEnabled": False},
}


def use_real_agents(world):
    for agent in MODELS:
        assert (TOOLS / "npm/node_modules/.bin" / agent).exists(), "run tests/interop/install"
    world.env["PATH"] = f"{TOOLS}/npm/node_modules/.bin:{TOOLS}/conda/bin:{NODE.parent}:{world.env['PATH']}"
    configure(world, "")


def configure(world, text):
    world.write({".config/run-agent/config.toml": f'timeout = "150s"\n{text}'}, world.home)


def run_bare(world, agent, prompt="Tidy up.", **options):
    """Runs the CLI as the user does, with the project trusted."""
    codex_trust = f'[projects."{world.project}"]\ntrust_level = "trusted"\n'
    world.write({".gemini/settings.json": json.dumps(GEMINI_LOGIN), ".codex/config.toml": codex_trust}, world.home)
    world.call(["sh", "-c", f"{BARE[agent]} --model {MODELS[agent]}"], input=prompt, **options)


def strings(value):
    if isinstance(value, str):
        return [value]
    children = value.values() if isinstance(value, dict) else value if isinstance(value, list) else []
    return [text for child in children for text in strings(child)]


def sent(requests, text):
    return any(text in string for string in strings([request["body"] for request in requests]))


def headers_of(request):
    return {name.lower(): value for name, value in request["headers"].items()}


def search_for(key):
    """The bracket keeps the command itself from matching."""
    places = "/proc/[0-9]*/environ /proc/[0-9]*/cmdline /work /tmp $HOME /etc"
    return f"echo key-found-in-$(grep -rlas -D skip '{key[:-1]}[{key[-1]}]' {places} | wc -l)-files"
