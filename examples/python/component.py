"""Loads the component. wasmtime-py gives a result whose two sides differ in type as the bare value."""

import functools
import itertools
import secrets
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from wasmtime import Engine, Store
from wasmtime.component import Component, Linker, Record, ResourceAny, ResourceHost, ResourceType, Variant

WASM = Path(__file__).resolve().parents[2] / "host/component/run-agent-plain-turn.wasm"
PROCESS, READER = 1, 2


class Refusal(Exception):
    """What an operation raises to return a `sprite-error`: the case, then its text if it has one."""


def record(**fields: object) -> Record:
    value = Record()
    vars(value).update({name.replace("_", "-"): field for name, field in fields.items()})
    return value


@functools.cache
def compiled() -> tuple[Engine, Component]:
    engine = Engine()
    return engine, Component.from_file(engine, str(WASM))


def load(sprites: object, now_ns: Callable[[], int] = time.time_ns) -> Callable[..., Any]:
    """A fresh instance, as a function: `call("turns.run", request, settings)`.

    `sprites`, and the processes that its `exec` returns, have methods named as in the WIT."""
    engine, component = compiled()
    store, linker = Store(engine), Linker(engine)
    processes: dict[int, object] = {}
    handles = itertools.count()

    def operation(name: str, _: Store, *args: object) -> object:
        try:
            value = getattr(sprites, name.replace("-", "_"))(*args)
        except Refusal as refusal:
            return Variant(*refusal.args)
        # Any exception would trap the component, which could then not undo the turn.
        except Exception as error:  # noqa: BLE001
            return Variant("failed", str(error))
        if name != "exec":
            return value
        processes[handle := next(handles)] = value
        return ResourceHost.own(handle, PROCESS)

    def method(name: str, store: Store, process: ResourceAny, *args: object) -> object:
        try:
            return getattr(processes[process.to_host(store).rep], name.replace("-", "_"))(*args)
        except Exception as error:
            # Only these two can fail in the WIT.
            if name not in ("next", "kill"):
                raise
            failure = Variant("failed", str(error))
            return Variant("err", failure) if name == "next" else failure

    def drop(_: object, handle: int) -> None:
        del processes[handle]

    def no_reader(*_: object) -> None:
        raise RuntimeError("this host gives each file whole, so it has made no reader")

    def wall_clock(_: Store) -> Record:
        seconds, nanoseconds = divmod(now_ns(), 10**9)
        return record(seconds=seconds, nanoseconds=nanoseconds)

    versioned = {name.partition("@")[0]: name for name in component.type.imports(engine)}
    with linker.root() as root:
        with root.add_instance(versioned["run-agent:turn/sprites"]) as imports:
            imports.add_resource("process", ResourceType.host(PROCESS), drop)
            imports.add_resource("reader", ResourceType.host(READER), drop)
            imports.add_func("[method]reader.next", no_reader)
            for name in "create", "checkpoint", "exec", "restore", "destroy", "write-files", "read-file":
                imports.add_func(name, functools.partial(operation, name))
            for name in "write", "close-stdin", "next", "kill":
                imports.add_func(f"[method]process.{name}", functools.partial(method, name))
        with root.add_instance(versioned["wasi:clocks/wall-clock"]) as imports:
            imports.add_func("now", wall_clock)
        with root.add_instance(versioned["wasi:clocks/monotonic-clock"]) as imports:
            imports.add_func("now", lambda _: time.monotonic_ns())
        with root.add_instance(versioned["wasi:random/random"]) as imports:
            imports.add_func("get-random-u64", lambda _: secrets.randbits(64))
    instance = linker.instantiate(store, component)

    def call(export: str, *args: object) -> Any:
        interface, name = export.split(".")
        parent = instance.get_export_index(store, f"run-agent:turn/{interface}@0.2.0")
        index = instance.get_export_index(store, name, parent)
        function = instance.get_func(store, index) if index else None
        if function is None:
            raise LookupError(f"the component does not export {export}")
        return function(store, *args)

    return call
