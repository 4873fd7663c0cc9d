"""File systems that only this process and its children see."""

import ctypes
from contextlib import contextmanager, suppress

CLONE_NEWNS, MNT_DETACH = 0x20000, 2
MS_RDONLY, MS_REMOUNT, MS_BIND, MS_REC, MS_SLAVE = 0x1, 0x20, 0x1000, 0x4000, 0x80000
libc = ctypes.CDLL(None, use_errno=True)


def mount(source, path, kind, flags, options=None):
    assert libc.mount(source, bytes(path), kind, ctypes.c_ulong(flags), options) == 0, ctypes.get_errno()


@contextmanager
def own_mount(path):
    assert libc.unshare(CLONE_NEWNS) == 0
    mount(None, b"/", None, MS_REC | MS_SLAVE)
    try:
        yield
    finally:
        libc.umount2(bytes(path), MNT_DETACH)


@contextmanager
def mounted(path, size):
    """A new one, in memory."""
    path.mkdir()
    with own_mount(path):
        mount(b"tmpfs", path, b"tmpfs", 0, f"size={size}".encode())
        yield path


@contextmanager
def read_only(path):
    with own_mount(path):
        mount(bytes(path), path, None, MS_BIND)
        mount(None, path, None, MS_REMOUNT | MS_BIND | MS_RDONLY)
        yield


def move_store(world, disk):
    world.store = disk / "store"
    world.env["RUN_AGENT_HOME"] = str(world.store)


def fill(disk, leaving):
    with open(disk / "ballast", "wb", buffering=0) as ballast:
        with suppress(OSError):
            while ballast.write(bytes(1 << 20)):
                pass
        ballast.truncate(max(0, ballast.tell() - leaving))
