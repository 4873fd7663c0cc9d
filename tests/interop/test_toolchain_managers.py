"""Version managers choose the same version inside as outside.

mise and rbenv are the real programs. pyenv, asdf and nvm are in none of the registries that the tests install from, so
each is its real layout on disk, with a short script where it has a program. Each managed version only prints its name.
"""

import pytest
from support.toolchains import on_both_sides, outside, put_on_path, use, write_programs

PYENV_SHIM = """#!/usr/bin/env bash
export PYENV_ROOT="{root}"
exec "{root}/libexec/pyenv" exec "${{0##*/}}" "$@"
"""
PYENV = """#!/bin/sh
version=$(cat .python-version 2>/dev/null || cat "$PYENV_ROOT/version")
exec "$PYENV_ROOT/versions/$version/bin/$2"
"""
ASDF_SHIM = """#!/usr/bin/env bash
# asdf-plugin: nodejs 20.0.0
exec asdf exec "node" "$@"
"""
ASDF = """#!/bin/sh -e
version=$(cat .tool-versions ~/.tool-versions 2>/dev/null | sed -n '1s/^nodejs //p')
test -d ~/.asdf/plugins/nodejs/bin
exec ~/.asdf/installs/nodejs/"$version"/bin/"$2"
"""
NVM = """nvm() { PATH=$NVM_DIR/versions/node/v$(cat .nvmrc 2>/dev/null || cat "$NVM_DIR/alias/default")/bin:$PATH; }
"""

each_pin = pytest.mark.parametrize("pinned", ["globally", "in the project"])


def install(world, path, *versions):
    write_programs(world, {path.format(version): f"#!/bin/sh\necho {version}\n" for version in versions})


def test_mise_trusts_the_project_that_the_user_trusted(world):
    """mensfeld/code-on-incus#328."""
    use(world, "mise")
    world.write({"mise.toml": '[env]\nGREETING = "hello"\n'})
    outside(world, "mise trust")
    assert on_both_sides(world, "mise exec -- printenv GREETING") == "hello\n"


@each_pin
def test_mise_gives_the_version_that_the_user_pinned(world, pinned):
    use(world, "mise")
    install(world, ".local/share/mise/installs/node/{}/bin/node", "20.0.0", "22.0.0")
    world.write({".config/mise/config.toml": '[tools]\nnode = "20.0.0"\n'}, world.home)
    if pinned == "in the project":
        world.write({".tool-versions": "node 22.0.0\n"})
    outside(world, "mise reshim")
    put_on_path(world, world.home / ".local/share/mise/shims")
    assert on_both_sides(world, "node --version") == ("20.0.0\n" if pinned == "globally" else "22.0.0\n")


@each_pin
def test_rbenv_gives_the_version_that_the_user_pinned(world, pinned):
    install(world, ".rbenv/versions/{}/bin/ruby", "3.3.0", "3.4.0")
    outside(world, "rbenv rehash; rbenv global 3.3.0")
    if pinned == "in the project":
        outside(world, "rbenv local 3.4.0")
    put_on_path(world, world.home / ".rbenv/shims")
    assert on_both_sides(world, "ruby --version") == ("3.3.0\n" if pinned == "globally" else "3.4.0\n")


@each_pin
def test_pyenvs_layout_gives_the_version_that_the_user_pinned(world, pinned):
    root = world.home / ".pyenv"
    install(world, ".pyenv/versions/{}/bin/python", "3.12.0", "3.13.0")
    write_programs(world, {".pyenv/shims/python": PYENV_SHIM.format(root=root), ".pyenv/libexec/pyenv": PYENV})
    world.write({"version": "3.12.0\n"}, root)
    if pinned == "in the project":
        world.write({".python-version": "3.13.0\n"})
    put_on_path(world, root / "shims")
    assert on_both_sides(world, "python --version") == ("3.12.0\n" if pinned == "globally" else "3.13.0\n")


@each_pin
def test_asdfs_layout_gives_the_version_that_the_user_pinned(world, pinned):
    install(world, ".asdf/installs/nodejs/{}/bin/node", "20.0.0", "22.0.0")
    programs = {".asdf/shims/node": ASDF_SHIM, ".asdf/plugins/nodejs/bin/install": "#!/bin/sh\n", "bin/asdf": ASDF}
    write_programs(world, programs)
    world.write({".tool-versions": "nodejs 20.0.0\n"}, world.home)
    if pinned == "in the project":
        world.write({".tool-versions": "nodejs 22.0.0\n"})
    put_on_path(world, world.home / "bin")
    put_on_path(world, world.home / ".asdf/shims")
    assert on_both_sides(world, "node --version") == ("20.0.0\n" if pinned == "globally" else "22.0.0\n")


def test_nvms_layout_gives_the_active_version_its_global_tools_and_the_projects_version(world):
    root = world.home / ".nvm"
    active = root / "versions/node/v20.0.0"
    install(world, ".nvm/versions/node/v{}/bin/node", "20.0.0", "22.0.0")
    tool = active / "lib/node_modules/tool"
    write_programs(world, {tool / "cli": '#!/bin/sh\ncat "$(dirname "$(readlink -f "$0")")/package.json"\n'})
    (active / "bin/tool").symlink_to("../lib/node_modules/tool/cli")
    world.write({"nvm.sh": NVM, "alias/default": "20.0.0\n", tool / "package.json": "{}\n"}, root)
    world.write({".nvmrc": "22.0.0\n"})
    world.env["NVM_DIR"] = str(root)
    put_on_path(world, active / "bin")
    script = 'node --version; tool; . "$NVM_DIR/nvm.sh"; nvm use; node --version'
    assert on_both_sides(world, script) == "20.0.0\n{}\n22.0.0\n"
