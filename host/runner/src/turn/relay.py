"""Offers the host's model gateway on a sprite's loopback: relay.py ADDRESS AGENT_PORT HOST_PORT

Only the host can open a connection, so it keeps a few waiting here. Each of the agent's connections is joined to one.
"""

import collections
import contextlib
import errno
import os
import socket
import sys
import threading
import time

# The host's first byte says what it wants. WAIT is answered with READY, and later CALL with ANSWER.
WAIT, QUIT, READY, CALL, ANSWER = b"w", b"q", b"r", b"c", b"a"
ANSWER_SECONDS = 5
PATIENCE_SECONDS = 30
ABANDONED_SECONDS = 120
MOST_WAITING = 8
UNAVAILABLE = b"HTTP/1.1 503 No Connection To The Host\r\ncontent-length: 0\r\nconnection: close\r\n\r\n"

waiting: collections.deque[socket.socket] = collections.deque(maxlen=MOST_WAITING)
arrived = threading.Condition()


def greet(host: socket.socket) -> None:
    with contextlib.suppress(OSError):
        host.settimeout(ANSWER_SECONDS)
        wish = host.recv(1)
        if wish == QUIT:
            os._exit(0)
        if wish == WAIT:
            host.sendall(READY)
            with arrived:
                waiting.append(host)
                arrived.notify()


def live_connection() -> "socket.socket | None":
    deadline = time.monotonic() + PATIENCE_SECONDS
    while True:
        with arrived:
            if not arrived.wait_for(lambda: waiting, deadline - time.monotonic()):
                return None
            host = waiting.pop()
        with contextlib.suppress(OSError):
            host.sendall(CALL)
            if host.recv(1) == ANSWER:
                host.settimeout(None)
                return host


def copy(source: socket.socket, sink: socket.socket) -> None:
    with contextlib.suppress(OSError):
        sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        while data := source.recv(1 << 16):
            sink.sendall(data)
    for end in source, sink:
        with contextlib.suppress(OSError):
            end.shutdown(socket.SHUT_RDWR)


def join(agent: socket.socket) -> None:
    if host := live_connection():
        threading.Thread(target=copy, args=(host, agent), daemon=True).start()
        copy(agent, host)
    else:
        with contextlib.suppress(OSError):
            agent.sendall(UNAVAILABLE)


def accept_agents(listener: socket.socket) -> None:
    while True:
        with contextlib.suppress(OSError):
            threading.Thread(target=join, args=(listener.accept()[0],), daemon=True).start()


def main() -> None:
    try:
        agents = socket.create_server((sys.argv[1], int(sys.argv[2])))
        hosts = socket.create_server(("127.0.0.1", int(sys.argv[3])))
    except OSError as error:
        # It is harmless to start this twice.
        sys.exit(0 if error.errno == errno.EADDRINUSE else str(error))
    threading.Thread(target=accept_agents, args=(agents,), daemon=True).start()
    print("listening", flush=True)
    hosts.settimeout(ABANDONED_SECONDS)
    with contextlib.suppress(socket.timeout):
        while True:
            threading.Thread(target=greet, args=(hosts.accept()[0],), daemon=True).start()


main()
