"""Each page's `sh` blocks run in order, in a fresh project, with the real tools and a scripted model."""

import re
from urllib.parse import urlsplit

import pytest
from support.world import BINARY, NODE, REPOSITORY, TOOLS

PAGES = [REPOSITORY / "README.md", *sorted(REPOSITORY.glob("docs/*.md"))]
SCRIPTS = {
    page.name: "".join(re.findall(r"^```sh\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)) for page in PAGES
}


@pytest.mark.parametrize("page", [name for name, script in SCRIPTS.items() if script])
def test_the_examples_run(world, page):
    world.commit({"Makefile": "test:\n\ttest -s README.md\n"})
    world.model([{"shell": "echo steady >> README.md"}, {"text": "Fixed."}])
    # The providers' page has a server at each of these, and logs in to Google.
    url = world.env["ANTHROPIC_BASE_URL"]
    for port in 4000, 11434:
        world.spawn(
            [TOOLS / "conda/bin/socat", f"TCP-LISTEN:{port},fork,bind=127.0.0.1", f"TCP:{urlsplit(url).netloc}"]
        )
    world.env.update(ANTHROPIC_BEDROCK_BASE_URL=url, ANTHROPIC_VERTEX_BASE_URL=url)
    if page == "providers.md":
        world.write({".config/run-agent/config.toml": f'[providers.openrouter]\nbase-url = "{url}/v1"\n'}, world.home)
    world.write({"bin/gcloud": "#!/bin/sh\necho dummy-token\n"}, world.root)
    (world.root / "bin/gcloud").chmod(0o755)
    (world.root / "bin/run-agent").symlink_to(BINARY)
    folders = [world.root / "bin", TOOLS / "npm/node_modules/.bin", TOOLS / "conda/bin", NODE.parent, world.env["PATH"]]
    # `set -e` does not see a failure to the left of `&&`.
    script = SCRIPTS[page].replace(" && ", "\n")
    world.call(["bash", "-euxc", script], env={"PATH": ":".join(map(str, folders))})


def test_the_demo_runs(world):
    assert "Verified: " in world.call([REPOSITORY / "examples/demo", BINARY]).stdout


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_flags_exist(world, page):
    text = page.read_text()
    assert [link for link in re.findall(r"\]\(([^)#:]+)[)#]", text) if not (page.parent / link).exists()] == []
    foreign = {"--locked", "--path", "--features", "--offline", "--security-opt", "--open", "--type", "--bundle"}
    foreign |= {"--acp", "--max-turns"}
    flags = (
        set(re.findall(r"(?<![\w-])--[a-z][a-z-]+", text)) - foreign - {"--insecure-ignore-tlog", "--user", "--scope"}
    )
    known = set(re.findall(r"--[a-z][a-z-]+", world.cli("completions", "bash").stdout))
    of_other_programs = {"--hard", "--cached", "--binary", "--stat", "--oneline", "--against"}
    assert flags - known <= (of_other_programs if page.name in ("benchmarks.md", "git.md") else set())
