"""What `--lend` and `--read-root` let in, removing a lent folder, and being told what a command lacked."""

import json

import pytest
from support.observe import changed, files_in, notices, printed


@pytest.fixture
def generated(world):
    """A world whose project needs an ignored file."""
    world.commit({".gitignore": "version.py\ndist/\n", "app/main.py": "import version\nprint(version.NUMBER)\n"})
    world.write({"app/version.py": "NUMBER = 1\n", "dist/bundle.js": "bundled\n"})
    return world


@pytest.mark.parametrize("flag", ["--lend", "--read-root"])
def test_an_ignored_file_or_folder_is_at_its_place_and_in_no_patch(generated, flag):
    flags = [flag, "app/version.py", flag, "dist"]
    script = "python3 -B app/main.py; cat /work/project/dist/bundle.js"
    assert printed(generated, script, *flags, "--check", script) == "1\nbundled\n"
    turn = generated.turn("true", *flags)
    assert (changed(turn), turn["notices"]) == ({}, [])
    assert printed(generated, "ls . app") == ".:\nREADME.md\napp\n\napp:\nmain.py\n"


@pytest.mark.parametrize("flag", ["--lend", "--read-root"])
def test_a_secret_that_is_let_in_is_in_no_patch(world, flag):
    world.write({"local.env": "MODE=test\n"})
    turn = world.turn("grep -q MODE local.env && git add -A && ! git ls-files | grep env", flag, "local.env")
    assert changed(turn) == {} and "sprite.other_work" not in notices(turn)


def test_a_tracked_file_is_not_lent_since_edits_to_it_would_be_lost(world):
    assert "is tracked" in world.cli("run", "true", "--lend", "README.md", expect=2).stderr


def test_what_is_ignored_piece_by_piece_in_a_dependency_folder_is_lent(world):
    world.commit({".gitignore": "vendor/*\n!vendor/own\n", "vendor/own": "own\n"})
    world.write({"vendor/a/b": "b\n", "vendor/autoload.php": "load\n", "vendor/auth.json": "decoy\n"})
    assert printed(world, "cat vendor/a/b vendor/*.* vendor/own") == "b\nload\nown\n"
    assert changed(world.turn("echo x | tee vendor/a/b vendor/autoload.php vendor/own")) == {"vendor/own": "modified"}


def test_an_extension_that_was_built_in_place_is_lent(world):
    world.commit(
        {".gitignore": "*.so\n", "a/__init__.py": "", "a/_b.cpython-311-x86_64-linux-gnu.so": "", "a/c.so": ""}
    )
    assert printed(world, "ls a/*.so") == "a/_b.cpython-311-x86_64-linux-gnu.so\n"


def test_a_lent_file_can_be_replaced_and_stays_as_it_was(generated):
    script = "sed -i s/1/2/ app/version.py; python3 -B app/main.py"
    assert printed(generated, script, "--lend", "app/version.py", "--check", "grep 1 app/version.py") == "2\n"
    assert (generated.project / "app/version.py").read_text() == "NUMBER = 1\n"


def test_a_read_root_cannot_be_the_project_but_can_hold_it(generated):
    assert "project's own copy" in generated.cli("run", "true", "--read-root", ".", expect=2).stderr
    generated.write({"src/sibling/a": "a\n", "src/app/b": "b\n", "src/app/.env": "decoy\n"}, generated.home)
    script = "cat ../sibling/a b; test ! -e .env; touch c"
    assert printed(generated, script, "--read-root", "..", cwd=generated.home / "src/app") == "a\nb\n"


def test_node_modules_may_be_a_link_to_another_checkouts(world):
    world.commit({".gitignore": "node_modules\n"})
    world.write({"main/node_modules/a": "a\n"}, world.root)
    (world.project / "node_modules").symlink_to("../main/node_modules")
    assert changed(world.turn("grep a node_modules/a && echo b >node_modules/a")) == {}
    assert (world.root / "main/node_modules/a").read_text() == "a\n"


@pytest.mark.parametrize(
    "remove",
    [
        "rm -rf web/node_modules",
        "rm -rf /work/project/web/node_modules/",
        "cd web; python3 -c 'import shutil; shutil.rmtree(\"node_modules\")'; cd ..",
        "rm -r web; git checkout web",
    ],
)
def test_a_lent_folder_can_be_removed_and_made_again(each_user, remove):
    world = each_user
    world.commit(
        {".gitignore": "node_modules\n", "web/a": "", "web/node_modules/a/b": "", "web/node_modules/.npmrc": ""}
    )
    before = files_in(world.project)
    script = f"set -e; {remove}; mkdir web/node_modules; touch web/node_modules/new; test ! -e web/node_modules/a"
    turn = world.turn(script, "--check", "test -e web/node_modules/a/b")
    assert (changed(turn), turn["notices"], files_in(world.project)) == ({}, [], before)


def test_removing_another_folder_of_that_name_leaves_a_lent_one_alone(world):
    world.commit({".gitignore": "/target\n", "target/a": "a\n"})
    assert printed(world, "mkdir /tmp/target; rmdir /tmp/target; ! rmdir target; cat target/a") == "a\n"


def test_a_folder_is_lent_from_a_long_path_to_a_store_with_one(world):
    deep = world.root / ("d" * 200) / ("e" * 200)
    world.write({"app/.gitignore": "vendor\n", "app/vendor/a": "a\n"}, deep)
    world.env["RUN_AGENT_HOME"] = str(deep / "store")
    assert printed(world, "cat vendor/a", cwd=deep / "app") == "a\n"


@pytest.mark.parametrize(
    ("command", "flag"),
    [
        ("python3 -B app/main.py", "--lend app/version.py"),
        ("cat dist/bundle.js", "--lend dist"),
        ("test -s .env", "--lend .env"),
        ("cat ../sibling/package.json", "--read-root {root}/sibling"),
        ("cat linked/run", "--read-root {root}/data/run"),
        ("{root}/data/run", "--read-root {root}/data/run"),
        ("python3 -c \"import os; os.environ['APP_MODE']\"", "--env APP_MODE"),
    ],
)
@pytest.mark.parametrize("as_check", [False, True])
def test_a_command_that_lacks_something_is_told_the_flag_that_lets_it_in(generated, command, flag, as_check):
    world = generated
    world.write({"sibling/package.json": "{}", "data/run": "#!/bin/sh\n", "project/.env": "A=b"}, world.root)
    (world.root / "data/run").chmod(0o755)
    (world.project / "linked").symlink_to("../data")
    world.env["APP_MODE"] = "test"
    command, flag = command.format(root=world.root), flag.format(root=world.root)
    args = ["true", "--check", command] if as_check else [command]
    assert notices(world.turn(*args, expect=1))["sandbox.left_out"].endswith(f"add `{flag}`")
    world.turn(*args, *flag.split())


def test_an_agent_cannot_have_the_user_told_to_let_in_what_is_private(world):
    world.write({".ssh/config": "", ".netrc": "", "diary": ""}, world.home)
    (world.home / "diary").chmod(0o600)
    paths = " ".join(str(path) for path in [*(world.home / name for name in [".ssh/config", ".netrc", "diary", ""])])
    turn = world.turn(f"echo missing: {paths} {world.store} CI_TOKEN; false", env={"CI_TOKEN": "x"}, expect=1)
    assert "sandbox.left_out" not in notices(turn)


def test_a_dry_run_lists_what_the_turn_would_see_and_reach_and_starts_nothing(world):
    world.commit({".gitignore": "node_modules\n", "package.json": "{}", "node_modules/.npmrc": ""})
    world.write({".env": "A=b", "notes": "not to be stored"})
    world.write({".npm/_cacache/a": "", ".npmrc": "registry=https://r.example", "notes/a": ""}, world.home)
    requests = world.model([{"text": "unused"}])
    flags = ["--dry-run", "--read-root", world.home / "notes", "--allow-host", "a.example", "--provider", "openai"]
    flags += ["--env", "API_TOKEN=dummy-value"]
    exposures = world.turn("touch ran", *flags)["exposures"]
    assert all(exposure["reason"] for exposure in exposures)
    assert {exposure["what"]: exposure["access"] for exposure in exposures}.items() >= {
        str(world.project): "copy",
        str(world.project / "node_modules"): "lent",
        str(world.home / ".npm/_cacache"): "lent",
        str(world.home / "notes"): "read",
        "/usr": "read",
        str(world.home / ".npmrc"): "filtered",
        "API_TOKEN": "variable",
        "a.example": "network",
        world.env["ANTHROPIC_BASE_URL"]: "network",
        str(world.project / ".env"): "hidden",
        str(world.project / "node_modules/.npmrc"): "hidden",
    }.items()
    table = world.cli("run", "touch ran", *flags).stdout
    assert len(table.splitlines()) == len(exposures) + 1 and "dummy-value" not in table
    assert (json.loads(world.cli("list", "--json").stdout), requests()) == ([], [])
    assert not any(b"not to be stored" in data for _, data in files_in(world.store).values())


def test_a_dry_run_names_all_that_a_turn_finds_in_the_home_folder(world):
    names = [".cargo/bin/a", ".cargo/registry/a", ".rustup/a", ".m2/repository/a", ".tool-versions", "bin/a", "private"]
    world.write(dict.fromkeys(names, "#!/bin/sh\n"), world.home)
    (world.home / "bin/a").chmod(0o755)
    world.env["PATH"] += f":{world.home}/bin"
    world.commit({"Cargo.toml": ""})
    listed = tuple(exposure["what"] for exposure in world.turn("true", "--dry-run")["exposures"])
    found = printed(world, "find ~ -type f").split()
    assert len(found) == 5 and all(path.startswith(listed) for path in found)
