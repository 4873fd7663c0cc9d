"""The seven sprite operations over Fly's SDK. Its streams can lose bytes, so set `settings.lossy`."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from queue import Empty, SimpleQueue
from threading import Thread
from types import SimpleNamespace
from typing import Any

from component import Refusal, record
from sprites import Sprite, SpritesClient
from sprites.exceptions import ExitError, FileNotFoundError_, IsADirectoryError_, NotFoundError, SpriteError
from sprites.types import StreamMessage
from wasmtime.component import Variant

FILE_ERRORS: dict[type, str] = {FileNotFoundError_: "no-such-file", IsADirectoryError_: "not-a-file"}


class Process:
    def __init__(self, sprite: Sprite, argv: list[str], folder: str) -> None:
        self.events: SimpleQueue[Variant] = SimpleQueue()
        Thread(target=self.follow, args=(sprite, argv, folder), daemon=True).start()

    def follow(self, sprite: Sprite, argv: list[str], folder: str) -> None:
        stdout = SimpleNamespace(write=lambda data: self.events.put(Variant("ok", Variant("stdout", data))))
        code = 0
        try:
            sprite.command(*argv, cwd=folder, stdout=stdout).run()
        except ExitError as error:
            code = error.exit_code()
        except Exception as error:  # noqa: BLE001 - or the component would wait on a dead thread
            return self.events.put(Variant("err", Variant("failed", str(error))))
        self.events.put(Variant("ok", Variant("exited", record(code=code, digests=None))))

    def next(self, wait_ms: int) -> Variant:
        try:
            return self.events.get(timeout=wait_ms / 1000)
        except Empty:
            return Variant("ok", Variant("idle"))


def completed(stream: Iterable[StreamMessage]) -> None:
    """A failed checkpoint or restore still has status 200."""
    *_, last = StreamMessage(type="none"), *stream
    if last.type != "complete":
        raise Refusal("failed", last.error or "the reply ended early")


def find(sprite: Sprite, key: str, value: str) -> str:
    """The list runs newest first, after the live disk."""
    for checkpoint in sprite.list_checkpoints():
        if checkpoint.id != "Current" and (getattr(checkpoint, key) or "") == value:
            return checkpoint.id
    raise Refusal("no-such-checkpoint")


class Fly:
    def __init__(self, client: SpritesClient) -> None:
        self.client = client

    @contextmanager
    def on(self, name: str) -> Iterator[Sprite]:
        """A missing sprite and a missing file are both 404, so an error is judged by asking for the sprite."""
        try:
            yield self.client.sprite(name)
        except SpriteError as error:
            try:
                self.client.get_sprite(name)
            except NotFoundError:
                raise Refusal("no-such-sprite") from error
            except SpriteError as doubt:
                raise Refusal("failed", str(doubt)) from error
            case = FILE_ERRORS.get(type(error))
            raise (Refusal(case) if case else Refusal("failed", str(error))) from error

    def create(self, name: str, image: str | None) -> None:
        try:
            self.client.create_sprite(name)
        except SpriteError as error:
            # The SDK gives the status only as text.
            raise (Refusal("name-taken") if "status 409" in str(error) else Refusal("failed", str(error))) from error

    def checkpoint(self, name: str, comment: str) -> str:
        with self.on(name) as sprite:
            completed(sprite.create_checkpoint(comment))
            return find(sprite, "comment", comment)

    def exec(self, name: str, command: Any) -> Process:
        return Process(self.client.sprite(name), command.argv, command.dir)

    def restore(self, name: str, checkpoint: Variant) -> str:
        with self.on(name) as sprite:
            found = find(sprite, checkpoint.tag, str(checkpoint.payload))
            completed(sprite.restore_checkpoint(found))
            return found

    def destroy(self, name: str) -> None:
        with self.on(name) as sprite, suppress(NotFoundError):
            sprite.destroy()

    def write_files(self, name: str, files: list[Any]) -> None:
        for file in files:
            try:
                with self.on(name) as sprite:
                    path = sprite.filesystem() / file.path
                    path.rmtree() if file.contents is None else path.write_bytes(file.contents, mode=0o600)
            except Refusal as refusal:
                if file.contents is not None or refusal.args != ("no-such-file",):
                    raise

    def read_file(self, name: str, path: str, purpose: str) -> bytes:
        with self.on(name) as sprite:
            return (sprite.filesystem() / path).read_bytes()
