"""The input limits of docs/commands.md, on both sides, within a capped address space."""

import base64
import json
import os
import resource

import pytest
from support.observe import listed, sprites

KIB, MIB, GIB = 1 << 10, 1 << 20, 1 << 30
PNG = b"\x89PNG\r\n\x1a\n"
REQUEST = json.dumps({"agent": "true", "task": {"prompt": "hi"}})


def cap():
    resource.setrlimit(resource.RLIMIT_AS, (2 * GIB, 2 * GIB))


CAPPED = {"preexec_fn": cap, "timeout": 60}


def completed(world, *args, **options):
    turn = world.turn(*args, **CAPPED, **options)
    assert turn["turn"]["status"] == "completed"
    return turn


def refusal(world, *args, **options):
    result = world.cli(*args, expect=2, **CAPPED, **options)
    assert (result.stdout, listed(world, "--all"), sprites(world)) == ("", [], [])
    return result.stderr


def sparse(path, size, start=b""):
    path.write_bytes(start)
    os.truncate(path, size)
    return path


def images(world, sizes):
    return [f"--image={sparse(world.root / f'{n}.png', size, PNG)}" for n, size in enumerate(sizes)]


def nested(depth):
    return "d/" * depth + "file"


def test_twenty_images_are_taken(world):
    assert "more than 20" in refusal(world, "run", "true", *images(world, [8] * 21))
    completed(world, "true", *images(world, [8] * 20))


def test_images_are_taken_up_to_their_total(world):
    assert "larger than the limit" in refusal(world, "run", "true", *images(world, [8 * MIB] * 3 + [8 * MIB + 1]))
    completed(world, "true", *images(world, [8 * MIB] * 4))


def test_a_request_at_every_limit_at_once_is_taken(world):
    sizes = [10 * MIB] * 3 + [2 * MIB]
    encoded = [{"data": base64.b64encode(PNG.ljust(size, b"\0")).decode(), "media_type": "image/png"} for size in sizes]
    request = {"agent": "true ".ljust(100 * KIB), "task": {"prompt": "x" * (8 * MIB), "images": encoded}}
    world.write({"request.json": json.dumps(request).ljust(64 * MIB)}, world.root)
    completed(world, "--input", world.root / "request.json")


@pytest.mark.parametrize("source", ["huge", "/dev/zero"])
@pytest.mark.parametrize(
    ("args", "limit"),
    [
        ("run true --prompt-file", "8 MiB"),
        ("run true --image", "10 MiB"),
        ("run --input", "64 MiB"),
        ("batch", "512 MiB"),
    ],
)
def test_a_file_larger_than_memory_is_refused(world, args, limit, source):
    sparse(world.root / "huge", 64 * GIB)
    assert limit in refusal(world, *args.split(), world.root / source)


def test_a_batch_file_one_byte_past_its_limit_is_refused(world):
    assert "512 MiB" in refusal(world, "batch", sparse(world.root / "batch", 512 * MIB + 1, f"{REQUEST}\n".encode()))


TEXTS = {
    "agent": lambda size: [": ".ljust(size, "x")],
    "check": lambda size: ["true", "--check", ": ".ljust(size, "x")],
    "system": lambda size: ["true", "--system-prompt", "x" * size],
    "env": lambda size: ["true", "--env", "A=" + "x" * size],
}


@pytest.mark.parametrize("name", TEXTS)
def test_a_text_is_taken_up_to_its_limit(world, name):
    said = refusal(world, "run", *TEXTS[name](100 * KIB + 1))
    assert name in said and "100 KiB" in said
    completed(world, *TEXTS[name](100 * KIB))


def test_a_project_past_its_depth_is_refused(world):
    world.write({nested(201): "deep\n"})
    assert "200" in refusal(world, "run", "true")


def test_a_deep_project_is_taken(world):
    world.write({nested(200): "deep\n"})
    turn = completed(world, f"echo more >>{nested(200)}")
    assert [file["path"] for file in turn["changes"]["files"]] == [nested(200)]


def test_a_project_past_its_size_is_refused(world):
    sparse(world.project / "huge", 16 * GIB + 1)
    assert "16 GiB" in refusal(world, "run", "true")
