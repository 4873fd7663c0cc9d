"""The user's own toolchains and dependency folders work in the sandbox, and stay as they were."""

import json
import os
import shutil
import sys
import tempfile
from pathlib import Path

import pytest
from support.observe import changed, dependencies, files_in, printed

CARGO_TEST = "cargo test --offline --lib"
LIBRARY = "pub fn answer() -> u8 { 42 }\n#[test]\nfn it_is_right() { assert_eq!(answer(), 6 * 7); }\n"


def put_on_path(world, *programs):
    for program in programs:
        found = shutil.which(program)
        assert found, f"these tests need `{program}`"
        world.env["PATH"] = f"{Path(found).parent}:{world.env['PATH']}"


@pytest.fixture
def crate(world):
    """A world whose project is a crate that has been built."""
    put_on_path(world, "cargo")
    world.env["RUSTUP_HOME"] = os.environ.get("RUSTUP_HOME", str(Path.home() / ".rustup"))
    world.env |= {name: os.environ[name] for name in ["RUSTUP_TOOLCHAIN"] if name in os.environ}
    manifest = '[package]\nname = "tiny"\nversion = "0.1.0"\nedition = "2021"\n'
    world.write({"Cargo.toml": manifest, "src/lib.rs": LIBRARY, ".gitignore": "/target\n"})
    world.call(CARGO_TEST.split())
    world.commit()
    return world


def test_cargo_test_passes_and_reuses_the_users_build(crate):
    before = files_in(crate.project)
    output = printed(crate, f"{CARGO_TEST} 2>&1")
    assert "1 passed" in output and "Compiling" not in output
    assert "1 failed" in printed(crate, f"sed -i s/42/41/ src/lib.rs; {CARGO_TEST} || true")
    assert files_in(crate.project) == before


def test_newer_build_cache_does_not_pass_a_broken_result(crate):
    # The agent's file is older than the user's build, as if they had built while the agent ran.
    agent = "sed -i s/42/41/ src/lib.rs; touch -d 2001-01-01 src/lib.rs"
    assert crate.turn(agent, "--check", CARGO_TEST, expect=1)["check"]["exitCode"] == 101


def test_a_build_cache_newer_than_a_sprites_edit_does_not_pass_its_check(crate):
    crate.cli("sprite", "create", "dev")
    crate.turn("sed -i s/42/41/ src/lib.rs", "--sprite", "dev")
    (crate.project / "src/lib.rs").touch()
    crate.call(CARGO_TEST.split())
    assert crate.turn("true", "--sprite", "dev", "--check", CARGO_TEST, expect=1)["check"]["exitCode"] == 101


def test_npm_test_passes_with_the_users_node_modules(world):
    put_on_path(world, "node", "npm")
    world.commit(
        {
            ".gitignore": "node_modules\n",
            "package.json": json.dumps({"name": "tiny", "scripts": {"test": "judge"}}),
            "index.js": "module.exports = 42;\n",
            "node_modules/judge/cli.js": "#!/usr/bin/env node\nconsole.log('got', require(process.cwd()));\n",
        }
    )
    world.call(["sh", "-ec", "cd node_modules; chmod +x judge/cli.js; mkdir .bin; ln -s ../judge/cli.js .bin/judge"])
    assert "got 43\n" in printed(world, "sed -i s/42/43/ index.js; npm test --no-update-notifier")


@pytest.mark.parametrize("ignore_file", [".gitignore", ".venv/.gitignore"])
def test_virtualenv_scripts_run_and_import_the_sandboxs_copy(each_user, ignore_file):
    check_virtualenv(each_user, "python3", ignore_file)


@pytest.mark.parametrize("ignore_file", [".gitignore", ".venv/.gitignore"])
def test_a_virtualenv_can_be_of_a_python_outside_the_system_folders(world, ignore_file):
    check_virtualenv(world, sys.executable, ignore_file)


def check_virtualenv(world, python, ignore_file):
    world.call([python, "-m", "venv", "--without-pip", ".venv"])
    [packages] = (world.project / ".venv").glob("lib/*/site-packages")
    # What `pip install -e .` writes: both hold the project's absolute path.
    world.commit(
        {
            ignore_file: ".venv\n" if ignore_file == ".gitignore" else "*\n",
            "src/tiny.py": "ANSWER = 42\n",
            packages / "__editable__.tiny.pth": f"{world.project}/src\n",
            ".venv/bin/judge": f"#!{world.project}/.venv/bin/python -B\nimport tiny\nprint(tiny.ANSWER)\n",
        }
    )
    (world.project / ".venv/bin/judge").chmod(0o755)
    assert world.call([".venv/bin/judge"]).stdout == "42\n"
    assert printed(world, "sed -i s/42/43/ src/tiny.py; .venv/bin/judge") == "43\n"


@pytest.mark.parametrize(
    ("folder", "args"), [("node_modules", []), ("web/node_modules", []), ("a,b:c", ["--lend", "a,b:c"])]
)
def test_writes_to_lent_folders_are_thrown_away(each_user, folder, args):
    world = each_user
    world.commit({".gitignore": f"{folder}\n", f"{folder}/a": "a\n", f"{folder}/d/b": "b\n"})
    before, look = files_in(world.project), f"cd {folder}; cat a d/b; test ! -e new"
    turn = world.turn(f"cd {folder} && echo x | tee a new && rm -r d && mkdir d", *args, "--check", look)
    assert (changed(turn), turn["notices"]) == ({}, [])
    assert [found["name"] for found in dependencies(world, turn) if "unmeasured" in found.get("uri", "")] == [folder]
    assert printed(world, look, *args) == "a\nb\n"
    assert files_in(world.project) == before


def test_a_tracked_dependency_folder_is_part_of_the_project(world):
    world.commit({"vendor/a": "a\n"})
    assert changed(world.turn("echo b >vendor/a")) == {"vendor/a": "modified"}


def test_a_dependency_folder_is_lent_though_one_file_in_it_is_tracked(world):
    world.commit({".gitignore": "node_modules/\n", "node_modules/.gitkeep": "", "node_modules/a/index.js": "a\n"})
    world.git("add", "-f", "node_modules/.gitkeep")
    assert printed(world, "cat node_modules/a/index.js", "--lend", "node_modules") == "a\n"


def test_toolchains_stay_as_they_were_and_come_without_credentials(each_user):
    world = each_user
    shown = [".cargo/bin/tool", ".cargo/registry/cache/a", ".rustup/a", ".nvm/versions/node/a", ".local/bin/tool"]
    hidden = [".cargo/credentials.toml", ".cargo/credentials", ".npmrc", ".pypirc", ".netrc", ".nvm/.npmrc"]
    hidden += [".config/gh/hosts.yml", ".local/share/keyrings/login", ".m2/settings.xml", ".gradle/gradle.properties"]
    config = '[alias]\nt = "test"\n[registry]\ntoken = "decoy"\n[registries.own]\ntoken = "decoy"\n'
    config += 'index = "https://user:decoy@example.invalid/"\n[env]\nKEY = "decoy"\n'
    world.write(dict.fromkeys(shown, "shown\n") | dict.fromkeys(hidden, "decoy\n"), world.home)
    world.write({".cargo/config.toml": config}, world.home)
    (world.home / ".local/bin/tool").chmod(0o755)
    world.commit({"Cargo.toml": ""})
    world.env["PATH"] += f":{world.home}/.cargo/bin:{world.home}/.local/bin:{world.home}"
    before = files_in(world.home)
    script = f"find {world.home} -type f -exec cat {{}} +; cd {world.home}; tee {' '.join(shown)} </dev/null || true"
    seen = printed(world, script)
    assert seen.count("shown\n") == len(shown)
    assert 't = "test"' in seen and "decoy" not in seen
    assert files_in(world.home) == before


def test_a_program_on_path_can_link_into_a_folder_of_its_own(world):
    tool = ".local/share/tool/versions/1"
    world.write(
        {f"{tool}/run": '#!/bin/sh\ncat "$(dirname "$(readlink -f "$0")")/data"\n', f"{tool}/data": "42\n"}, world.home
    )
    (world.home / tool / "run").chmod(0o755)
    (world.home / ".local/bin").mkdir()
    (world.home / ".local/bin/tool").symlink_to(world.home / tool / "run")
    world.env["PATH"] += f":{world.home}/.local/bin"
    assert changed(world.turn("tool >answer", "--check", "tool | cmp - answer")) == {"answer": "added"}
    assert world.turn("true", "--check", "tool")["check"]["exitCode"] == 0


def test_an_installations_own_credential_file_is_hidden(world):
    world.write({".nvm/versions/node/v20/etc/npmrc": "_authToken=dummy\n", ".nvm/versions/node/v20/x": "x"}, world.home)
    world.turn(f"cd {world.home}/.nvm/versions/node/v20 && test -s x && ! grep -q Token etc/npmrc")


def test_home_and_the_project_have_the_paths_that_they_have_outside(each_user):
    world = each_user
    script = 'echo ~ "$(getent passwd $(id -u) | cut -d: -f6)" "$PWD"; touch ~/a b; ls /home/sprite/a /work/project/b'
    assert printed(world, script).split()[:3] == [str(world.home), str(world.home), str(world.project)]


def test_a_cache_is_lent_only_to_a_project_of_its_ecosystem(world):
    world.write({".npm/_cacache/a": "npm\n", ".m2/repository/a": "maven\n"}, world.home)
    look = "cat ~/.npm/_cacache/a ~/.m2/repository/a || true"
    assert printed(world, look) == ""
    world.commit({"web/package.json": "{}"})
    assert printed(world, f"{look}; echo changed >~/.npm/_cacache/a") == "npm\n"
    assert printed(world, look, "--check", "grep npm ~/.npm/_cacache/a") == "npm\n"
    assert printed(world, look, "--no-caches") == ""


def test_a_tools_folder_can_be_moved_by_its_variable(world):
    world.write({"cargo/registry/a": "a\n", "cargo/credentials.toml": "decoy", "cache/pip/b": "b\n"}, world.root)
    world.env |= {"CARGO_HOME": str(world.root / "cargo"), "XDG_CACHE_HOME": str(world.root / "cache")}
    world.commit({"Cargo.toml": "", "pyproject.toml": ""})
    script = "touch $CARGO_HOME/.lock $XDG_CACHE_HOME/new; ls $CARGO_HOME; cat $CARGO_HOME/*/a $XDG_CACHE_HOME/pip/b"
    assert printed(world, script) == "registry\na\nb\n"
    assert not (world.root / "cargo/.lock").exists()


def test_a_link_that_a_turn_leaves_in_its_home_moves_no_later_mount(world):
    world.write({".nvm/versions/node/v20/etc/npmrc": "decoy\n"}, world.home)
    world.cli("sprite", "create", "dev")
    world.turn("mv ~/.nvm ~/old; mkdir ~/elsewhere; ln -s elsewhere ~/.nvm", "--sprite", "dev")
    assert printed(world, "find ~/elsewhere -mindepth 1", "--sprite", "dev") == ""


def test_a_cache_folder_that_is_a_link_to_another_disk_can_be_written_to(world):
    world.write({"disk/pip/a": "a\n", "disk/private": "decoy\n"}, world.root)
    (world.home / ".cache").symlink_to(world.root / "disk")
    world.commit({"pyproject.toml": ""})
    assert printed(world, "mkdir ~/.cache/new; ls ~/.cache/; cat ~/.cache/pip/a") == "new\npip\na\n"


def test_more_programs_than_descriptors_can_be_on_path(world):
    for folder in "ab":
        world.write({f"{folder}/{folder}{n}": "#!/bin/sh\n" for n in range(100)} | {f"{folder}/notes": ""}, world.home)
        world.call(["sh", "-c", f"chmod +x ~/{folder}/{folder}*"])
        world.env["PATH"] += f":{world.home / folder}"
    world.call(
        ["sh", "-c", 'ulimit -Sn 128; exec "$@"', "sh", world.binary, "run", "a99 && b99 && ulimit -Sn | grep 128"]
    )


def test_a_project_in_var_tmp_is_not_taken_for_memory(world):
    with tempfile.TemporaryDirectory(dir="/var/tmp") as project:
        assert changed(world.turn("sleep 0.2; touch a", "--dir", project, "--memory", "100M")) == {"a": "added"}
