"""cargo works inside as it does outside."""

import hashlib
import json
import os
from pathlib import Path

import pytest
from support.toolchains import (
    SECRET,
    assert_secret_stays_outside,
    on_both_sides,
    outside,
    serve_files,
    tar_of,
    use_the_machines,
)

MIRROR = '[source.crates-io]\nreplace-with = "company"\n[source.company]\nregistry = "sparse+{url}/"\n'
NAMED_REGISTRY = f'[registries.company]\nindex = "sparse+{{url}}/"\ntoken = "{SECRET}"\n'


def manifest(name):
    return f'[package]\nname = "{name}"\nversion = "1.0.0"\nedition = "2024"\n'


def library(name):
    return {"Cargo.toml": manifest(name), "src/lib.rs": f'pub const NAME: &str = "{name}";\n'}


@pytest.fixture(autouse=True)
def crate(world):
    """The project is a program that prints a name from the crate `first`."""
    use_the_machines(world, "cargo")
    world.env["RUSTUP_HOME"] = os.environ.get("RUSTUP_HOME", str(Path.home() / ".rustup"))
    world.env |= {name: os.environ[name] for name in ["RUSTUP_TOOLCHAIN"] if name in os.environ}
    main = 'fn main() { println!("{}", first::NAME); }\n'
    world.commit({"Cargo.toml": manifest("app"), "src/main.rs": main, ".gitignore": "/target\n"})


@pytest.fixture
def registry(serve):
    """A sparse registry of the crates `first` and `second`."""
    server = serve_files(serve)
    server.files["config.json"] = json.dumps({"dl": f"{server.url}/crates"})
    for name in ["first", "second"]:
        packed = tar_of({f"{name}-1.0.0/{path}": text for path, text in library(name).items()})
        entry = {"name": name, "vers": "1.0.0", "deps": [], "features": {}, "cksum": hashlib.sha256(packed).hexdigest()}
        server.files[f"{name[:2]}/{name[2:4]}/{name}"] = json.dumps(entry)
        server.files[f"crates/{name}/1.0.0/download"] = packed
    return server


def test_cargo_cleans_and_builds_again_from_the_users_registry_cache(world, registry):
    world.write({".cargo/config.toml": MIRROR.format(url=registry.url)}, world.home)
    outside(world, "cargo add first; cargo build")
    assert on_both_sides(world, "cargo clean; test ! -e target; cargo run --offline") == "first\n"


def test_cargo_builds_offline_with_a_git_dependency_from_the_users_cache(world):
    first = world.root / "first"
    world.write(library("first"), first)
    outside(world, "git init -q; git add -A; git commit -qm first", cwd=first)
    outside(world, f"cargo add first --git file://{first}; cargo fetch; rm -rf {first}")
    assert on_both_sides(world, "cargo run --offline") == "first\n"


def test_cargo_adds_a_crate_from_the_users_mirror(world, registry):
    world.write({".cargo/config.toml": MIRROR.format(url=registry.url)}, world.home)
    outside(world, "cargo add first; cargo build")
    script = "cargo add second; sed -i s/first/second/ src/main.rs; cargo run"
    assert on_both_sides(world, script, "--allow-host", registry.address) == "second\n"


def test_cargo_adds_a_crate_from_a_named_registry_without_the_users_token(world, registry):
    world.write({".cargo/config.toml": NAMED_REGISTRY.format(url=registry.url)}, world.home)
    script = "cargo add first --registry company; cargo run"
    assert on_both_sides(world, script, "--allow-host", registry.address) == "first\n"
    assert_secret_stays_outside(world)
