"""npm, pnpm and yarn work inside as they do outside."""

import base64
import hashlib
import json

import pytest
from support.toolchains import (
    SECRET,
    assert_secret_stays_outside,
    on_both_sides,
    outside,
    serve_files,
    tar_of,
    use,
    use_the_machines,
)

each_pnpm = pytest.mark.parametrize("pnpm", ["pnpm-10", "pnpm-12"])
USE_FIRST = """node -p 'require("first")'"""
USE_BOTH = """node -p 'require("first") + " " + require("second")'"""


def package(name):
    manifest = json.dumps({"name": name, "version": "1.0.0"})
    return tar_of({"package/package.json": manifest, "package/index.js": f"module.exports = '{name}';\n"})


@pytest.fixture(autouse=True)
def node_project(world):
    use_the_machines(world, "node")
    world.commit({"package.json": '{"name": "app"}\n', ".gitignore": "node_modules\n.yarn\n.pnp.*\n"})


@pytest.fixture
def registry(world, serve):
    """A registry of the packages `first` and `second`, which the user's `.npmrc` names with a token."""
    server = serve_files(serve)
    for name in ["first", "second"]:
        path, tarball = f"{name}/-/{name}-1.0.0.tgz", package(name)
        dist = {
            "tarball": f"{server.url}/{path}",
            "shasum": hashlib.sha1(tarball).hexdigest(),
            "integrity": f"sha512-{base64.b64encode(hashlib.sha512(tarball).digest()).decode()}",
        }
        listing = {
            "name": name,
            "dist-tags": {"latest": "1.0.0"},
            "time": {"1.0.0": "2020-01-01T00:00:00.000Z"},
            "versions": {"1.0.0": {"name": name, "version": "1.0.0", "dist": dist}},
        }
        server.files |= {name: json.dumps(listing), path: tarball}
    world.write({".npmrc": f"registry={server.url}/\n//{server.address}/:_authToken={SECRET}\n"}, world.home)
    return server


def test_npm_installs_afresh_from_the_users_cache(world, registry):
    outside(world, "npm install first")
    assert on_both_sides(world, f"rm -rf node_modules; npm ci --offline >&2; {USE_FIRST}") == "first\n"


def test_npm_adds_a_package_from_the_users_registry_without_their_token(world, registry):
    outside(world, "npm install first")
    assert f"Bearer {SECRET}" in [request.headers["Authorization"] for request in registry.requests]
    script = f"npm install second >&2; {USE_BOTH}"
    assert on_both_sides(world, script, "--allow-host", registry.address) == "first second\n"
    assert_secret_stays_outside(world)


def test_a_path_dependency_on_a_sibling_resolves_when_that_is_a_read_root(world):
    sibling = {"package.json": '{"name": "sibling", "version": "1.0.0"}', "index.js": "module.exports = 21;\n"}
    world.write(sibling, world.root / "sibling")
    outside(world, "npm install --offline ../sibling")
    script = """node -p 'require("sibling") + require("../sibling")'"""
    assert on_both_sides(world, script, "--read-root", "../sibling") == "42\n"


@each_pnpm
def test_pnpm_adds_a_package_from_a_file(world, pnpm):
    """pnpm/pnpm#14831: it fails if its store is read-only."""
    use(world, pnpm)
    world.write({"first.tgz": package("first"), "second.tgz": package("second")})
    outside(world, "pnpm add --offline ./first.tgz")
    assert on_both_sides(world, f"pnpm add --offline ./second.tgz >&2; {USE_BOTH}") == "first second\n"


@each_pnpm
def test_pnpm_installs_afresh_from_the_users_store(world, registry, pnpm):
    use(world, pnpm)
    outside(world, "pnpm add first")
    script = f"rm -rf node_modules; pnpm install --offline --frozen-lockfile >&2; {USE_FIRST}"
    assert on_both_sides(world, script) == "first\n"


@each_pnpm
def test_pnpm_adds_a_package_from_the_users_registry(world, registry, pnpm):
    use(world, pnpm)
    outside(world, "pnpm add first")
    script = f"pnpm add second >&2; {USE_BOTH}"
    assert on_both_sides(world, script, "--allow-host", registry.address) == "first second\n"


@pytest.fixture
def yarn_1(world, registry):
    use(world, "yarn-1")
    # Without this, yarn keeps root's cache in /usr/local/share and not in the home folder.
    world.env["FAKEROOTKEY"] = "1"
    world.write({".yarnrc": f'registry "{registry.url}"\n'}, world.home)
    outside(world, "yarn add first")


def test_yarn_1_installs_afresh_from_the_users_cache(world, yarn_1):
    script = f"rm -rf node_modules; yarn install --offline --frozen-lockfile >&2; {USE_FIRST}"
    assert on_both_sides(world, script) == "first\n"


def test_yarn_1_adds_a_package_from_the_users_registry(world, registry, yarn_1):
    script = f"yarn add second >&2; {USE_BOTH}"
    assert on_both_sides(world, script, "--allow-host", registry.address) == "first second\n"


@pytest.fixture
def yarn_4(world, registry):
    use(world, "yarn-4")
    settings = f'npmRegistryServer: "{registry.url}"\nnpmAuthToken: {SECRET}\nunsafeHttpWhitelist:\n  - 127.0.0.1\n'
    world.write({".yarnrc.yml": settings + "enableTelemetry: false\n"}, world.home)
    outside(world, "yarn add first")


def test_yarn_4_installs_from_the_users_cache(world, yarn_4):
    script = f"YARN_ENABLE_NETWORK=0 yarn install --immutable >&2; yarn {USE_FIRST}"
    assert on_both_sides(world, script) == "first\n"


def test_yarn_4_adds_a_package_from_the_users_registry_without_their_token(world, registry, yarn_4):
    script = f"yarn add second >&2; yarn {USE_BOTH}"
    assert on_both_sides(world, script, "--allow-host", registry.address) == "first second\n"
    assert_secret_stays_outside(world)
