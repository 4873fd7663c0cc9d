"""Fly's own SDKs, unmodified, against the emulator."""

import io
from pathlib import Path

import pytest
from sprites import SpritesClient
from sprites.exceptions import AuthenticationError, FileNotFoundError_, NotFoundError, SpriteError
from sprites.types import ListOptions, NetworkPolicy, PolicyRule
from support.world import NODE, SPRITES_TOKEN, TOOLS

EVERY_BYTE = bytes(range(256)) * 1000


@pytest.mark.parametrize(
    "case",
    [
        "creates_lists_and_destroys",
        "runs_commands",
        "runs_a_terminal",
        "proxies_a_port",
        "lists_and_kills_a_session",
        "reads_and_writes_files",
        "checkpoints_and_restores",
        "sets_the_network_policy",
    ],
)
def test_node_sdk(world, case):
    world.emulator()
    sdk = TOOLS / "npm/node_modules/@fly/sprites/dist/index.js"
    world.call([NODE, Path(__file__).with_name("node") / "sdk.mjs", sdk, case])


@pytest.fixture
def client(world):
    with SpritesClient(SPRITES_TOKEN, base_url=world.emulator()) as client:
        yield client


@pytest.fixture
def sprite(client):
    return client.create_sprite("box")


def test_python_sdk_creates_lists_and_destroys(client, sprite):
    with pytest.raises(SpriteError, match="409"):
        client.create_sprite("box")
    client.create_sprite("other")
    assert client.get_sprite("box").name == "box"
    first = client.list_sprites(ListOptions(max_results=1))
    second = client.list_sprites(ListOptions(continuation_token=first.next_continuation_token))
    assert [(page.has_more, page.sprites[0].name) for page in (first, second)] == [(True, "box"), (False, "other")]
    sprite.destroy()
    assert [listed.name for listed in client.list_all_sprites()] == ["other"]
    with pytest.raises(NotFoundError):
        client.get_sprite("box")
    with SpritesClient("wrong", base_url=client.base_url) as stranger, pytest.raises(AuthenticationError):
        stranger.get_sprite("other")


def test_python_sdk_runs_commands(sprite):
    script = 'printf "%s|" "$PWD" "$NAME" "$@"; echo oops >&2; exit 200'
    ran = sprite.run("sh", "-c", script, "sh", "a b+c;", "", cwd="/tmp", env={"NAME": "x=é"}, capture_output=True)
    assert (ran.stdout.decode(), ran.stderr, ran.returncode) == ("/tmp|x=é|a b+c;||", b"oops\n", 200)
    assert sprite.command("cat", stdin=io.BytesIO(EVERY_BYTE)).output() == EVERY_BYTE


def test_python_sdk_runs_a_terminal(sprite):
    command = sprite.command("sh", "-c", "stty size; echo oops >&2; exit 3", tty=True, tty_rows=30, tty_cols=100)
    command.stdout = io.BytesIO()
    with pytest.raises(SpriteError, match="3"):
        command.run()
    assert command.stdout.getvalue() == b"30 100\r\noops\r\n"


def test_python_sdk_reads_and_writes_files(sprite):
    folder = sprite.filesystem() / "work/a b"
    (folder / "é.bin").write_bytes(EVERY_BYTE, mode=0o755)
    assert (folder / "é.bin").read_bytes() == EVERY_BYTE
    assert sprite.command("stat", "-c", "%a %s", "/work/a b/é.bin").output() == b"755 256000\n"
    (folder / "é.bin").rename("moved")
    assert folder.listdir() == ["moved"]
    folder.rmtree()
    with pytest.raises(FileNotFoundError_):
        (folder / "moved").read_bytes()


def test_python_sdk_checkpoints_and_restores(sprite):
    work = sprite.filesystem() / "work"
    (work / "file").write_text("before")
    assert list(sprite.create_checkpoint("first"))[-1].type == "complete"
    assert [(saved.id, saved.comment) for saved in sprite.list_checkpoints()] == [("Current", None), ("v1", "first")]
    sprite.run("sh", "-c", "echo after >/work/file; touch /work/new", check=True)
    assert list(sprite.restore_checkpoint("v9"))[-1].type == "error"
    assert list(sprite.restore_checkpoint("v1"))[-1].type == "complete"
    assert ((work / "file").read_text(), work.listdir()) == ("before", ["file"])


def test_python_sdk_sets_the_network_policy(sprite):
    policy = NetworkPolicy([PolicyRule("example.invalid", "allow"), PolicyRule(include="defaults")])
    assert sprite.get_network_policy() == NetworkPolicy()
    sprite.update_network_policy(policy)
    assert sprite.get_network_policy() == policy
