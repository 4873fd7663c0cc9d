"""Runs a command with a fault at one of its file-system steps.

The kernel's seccomp notifier stops each system call and asks us, so the steps are those of the binary that users run,
SQLite's included, and one count covers all of its threads. The steps of git and of the sandbox are let through.
"""

import ctypes
import errno
import os
import select
import socket
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass, field

KILL, FAIL, FILL = FAULTS = ("kill", "fail", "fill")

# For each call: where its first argument says the file is, and what it does to it.
DESCRIPTOR, PATH, AT = "descriptor", "path", "at"
READS, CHANGES, TAKES_ROOM = range(3)
CALLS = {
    (DESCRIPTOR, READS): "read pread64 getdents64 fstat",
    (DESCRIPTOR, CHANGES): "fchmod fchown",
    (DESCRIPTOR, TAKES_ROOM): "write pwrite64 writev fsync fdatasync syncfs ftruncate fallocate copy_file_range",
    (PATH, READS): "open stat lstat readlink",
    (PATH, CHANGES): "unlink rmdir chmod",
    (PATH, TAKES_ROOM): "mkdir rename link",
    (AT, READS): "openat openat2 newfstatat statx readlinkat",
    (AT, CHANGES): "unlinkat utimensat fchmodat",
    (AT, TAKES_ROOM): "mkdirat renameat renameat2 linkat",
    ("symlink", TAKES_ROOM): "symlinkat",
}
ALLOW, NOTIFY, CONTINUE, AT_FDCWD = 0x7FFF0000, 0x7FC00000, 1, -100

seccomp = ctypes.CDLL("libseccomp.so.2")
seccomp.seccomp_init.restype = ctypes.c_void_p
# The library answers notifications only once it has asked the kernel what that can do.
assert seccomp.seccomp_api_get() >= 5, "the kernel has no seccomp notifier"
BY_NUMBER = {
    seccomp.seccomp_syscall_resolve_name(name.encode()): (name, *kind)
    for kind, names in CALLS.items()
    for name in names.split()
}


class Request(ctypes.Structure):
    _fields_ = (
        ("id", ctypes.c_uint64),
        ("thread", ctypes.c_uint32),
        ("flags", ctypes.c_uint32),
        ("number", ctypes.c_int),
        ("architecture", ctypes.c_uint32),
        ("instruction", ctypes.c_uint64),
        ("args", ctypes.c_uint64 * 6),
    )


class Response(ctypes.Structure):
    _fields_ = (
        ("id", ctypes.c_uint64),
        ("value", ctypes.c_int64),
        ("error", ctypes.c_int32),
        ("flags", ctypes.c_uint32),
    )


@dataclass
class Run:
    code: int = 0
    stderr: str = ""
    steps: int = 0
    """How many steps the fault could have been at."""
    hit: str = ""
    """The step that it was at, in words."""
    written_by_others: set = field(default_factory=set)
    """The names of the files that git or the sandbox wrote to."""


def watch_this_process(channel):
    context = ctypes.c_void_p(seccomp.seccomp_init(ALLOW))
    for number in BY_NUMBER:
        # A call that this architecture lacks has a number below zero.
        assert number < 0 or seccomp.seccomp_rule_add(context, NOTIFY, number, 0) == 0
    assert seccomp.seccomp_load(context) == 0
    socket.send_fds(channel, [b"."], [seccomp.seccomp_notify_fd(context)])


def peek(thread, address, size):
    with open(f"/proc/{thread}/mem", "rb", buffering=0) as memory:
        return os.pread(memory.fileno(), size, address) if address else b""


def describe(request):
    """A call's name, its file, and what it does to that."""
    (name, place, effect), args, thread = BY_NUMBER[request.number], list(request.args), request.thread

    def file_of(descriptor):
        number = ctypes.c_int(descriptor).value
        return os.readlink(f"/proc/{thread}/{'cwd' if number == AT_FDCWD else f'fd/{number}'}")

    if place == DESCRIPTOR:
        return name, file_of(args[0]), effect
    folder, path, flags = {PATH: [AT_FDCWD, *args], AT: args, "symlink": args[1:]}[place][:3]
    if name in ("open", "openat") and flags & (os.O_CREAT | os.O_TMPFILE & ~os.O_DIRECTORY):
        effect = TAKES_ROOM
    file = os.path.join(file_of(folder), os.fsdecode(peek(thread, path, 4096).partition(b"\0")[0]))
    is_there = os.path.isdir(file) if name.startswith("mkdir") else name.startswith("open") and os.path.isfile(file)
    return name, file, min(effect, CHANGES) if is_there else effect


def run(world, args, fault=FAIL, at=None):
    """Step `at` kills the command, or fails once, or finds the disk full from then on. With no `at`, steps are counted."""
    least_effect, done = {FAIL: READS, KILL: CHANGES, FILL: TAKES_ROOM}[fault], Run()
    ours, theirs = socket.socketpair()
    with ours, theirs, tempfile.TemporaryFile() as stderr:
        process = world.start(*args, stdout=stderr, stderr=stderr, preexec_fn=lambda: watch_this_process(theirs))
        (notifier,) = socket.recv_fds(ours, 1, 1)[1]

        def error_for(request):
            name, path, effect = describe(request)
            if not os.path.exists(f"/proc/{process.pid}/task/{request.thread}"):
                done.written_by_others |= {os.path.basename(path)} if name == "write" else set()
                return 0
            if effect < least_effect or not path.startswith(f"{world.root}/"):
                return 0
            done.steps += 1
            if done.steps != at:
                return errno.ENOSPC if fault == FILL and done.hit else 0
            done.hit = f"{name} {os.path.relpath(path, world.root)}"
            if fault == KILL:
                process.kill()
            return errno.ENOSPC if fault == FILL else errno.EIO

        serve(notifier, process, error_for)
        stderr.seek(0)
        done.code, done.stderr = process.wait(), stderr.read().decode(errors="replace")
    return done


def serve(notifier, process, error_for):
    """Answers until the command, and all that it started, have ended."""
    poller, deadline = select.poll(), time.monotonic() + 60
    poller.register(notifier, select.POLLIN)
    while True:
        assert time.monotonic() < deadline, "the command hangs"
        events = sum(event for _, event in poller.poll(10))
        if events & select.POLLIN:
            request, error = Request(), 0
            if seccomp.seccomp_notify_receive(notifier, ctypes.byref(request)) == 0:
                # The caller may have been killed meanwhile, or have given a descriptor that is not open.
                with suppress(OSError):
                    error = error_for(request)
                response = Response(request.id, 0, -error, 0 if error else CONTINUE)
                seccomp.seccomp_notify_respond(notifier, ctypes.byref(response))
        elif events:
            return os.close(notifier)
        else:
            process.poll()
