"""Go works inside as it does outside."""

import json

import pytest
from support.toolchains import on_both_sides, outside, use, zip_of

MODULE = "example.com/greet"


@pytest.fixture(autouse=True)
def go(world):
    use(world, "go")
    # Telemetry leaves a process behind, which writes in the home folder while a test compares it.
    outside(world, "go telemetry off")


@pytest.fixture
def proxy(world):
    """A module proxy that the user's settings name, and from which the project has the older of two versions.

    It is a folder, since Go never sends a request for a loopback address through HTTP_PROXY.
    """
    folder = world.root / "proxy"
    for version in ["v1.0.0", "v1.1.0"]:
        source = {f"{MODULE}@{version}/greet.go": f'package greet\n\nconst Version = "{version}"\n'}
        files = {"mod": f"module {MODULE}\n", "info": json.dumps({"Version": version}), "zip": zip_of(source)}
        world.write({f"{MODULE}/@v/{version}.{kind}": contents for kind, contents in files.items()}, folder)
    main = f'package main\n\nimport "{MODULE}"\n\nfunc main() {{ println(greet.Version) }}\n'
    world.write({"go.mod": "module app\n\ngo 1.21\n", "main.go": main})
    outside(world, f"go env -w GOPROXY=file://{folder} GOSUMDB=off; go get {MODULE}@v1.0.0")
    return folder


def test_go_from_conda_forge_finds_its_standard_library(world):
    # Its `bin/go` is a link to `go/bin/go`, beside which the standard library lies.
    assert on_both_sides(world, "go list fmt") == "fmt\n"


def test_go_builds_offline_from_the_users_caches(world, proxy):
    outside(world, "go run .")
    assert on_both_sides(world, "GOPROXY=off go run . 2>&1") == "v1.0.0\n"


def test_go_adds_a_module_from_the_users_proxy(world, proxy):
    """fullsend#1904: Go writes to GOMODCACHE."""
    script = f"go get {MODULE}@v1.1.0; go list -m {MODULE}"
    assert on_both_sides(world, script, "--read-root", proxy) == f"{MODULE} v1.1.0\n"
