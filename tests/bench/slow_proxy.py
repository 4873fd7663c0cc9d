"""A loopback HTTP proxy that delays each request, and counts round trips."""

import io
import math
import re
import socket
import socketserver
import threading
import time
from contextlib import suppress
from dataclasses import dataclass

DELAY_SECONDS = 0.05
BLOCK = 1 << 20


@dataclass
class Trip:
    asked: float
    answered: float = math.inf


def sequential(trips: list[Trip]) -> int:
    """The longest chain of requests in which each was sent after the answer to the one before began."""
    count, free_at = 0, -math.inf
    for trip in sorted(trips, key=lambda trip: trip.answered):
        if trip.asked >= free_at:
            count, free_at = count + 1, trip.answered
    return count


class Proxy(socketserver.ThreadingTCPServer):
    daemon_threads = True

    def __init__(self, upstream_port: int) -> None:
        super().__init__(("127.0.0.1", 0), Connection)
        self.upstream_port = upstream_port
        self.trips: list[Trip] = []


class Connection(socketserver.StreamRequestHandler):
    """A WebSocket's handshake is a request; its frames pass with no delay."""

    disable_nagle_algorithm = True
    server: Proxy
    rfile: io.BufferedReader
    trip: Trip

    def handle(self) -> None:
        with socket.create_connection(("127.0.0.1", self.server.upstream_port)) as self.upstream:
            self.upstream.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            replies = threading.Thread(target=self.pass_replies, daemon=True)
            replies.start()
            with suppress(OSError):
                while head := self.read_head():
                    self.pass_request(head)
            with suppress(OSError):
                self.upstream.shutdown(socket.SHUT_RDWR)
            replies.join()

    def read_head(self) -> bytes:
        head = b""
        while not head.endswith(b"\r\n\r\n"):
            if not (line := self.rfile.readline()):
                return b""
            head += line
        return head

    def pass_request(self, head: bytes) -> None:
        self.trip = Trip(time.monotonic())
        self.server.trips.append(self.trip)
        time.sleep(DELAY_SECONDS)
        self.upstream.sendall(head)
        if re.search(rb"(?im)^upgrade:", head):
            self.pass_bytes(math.inf)
        elif length := re.search(rb"(?im)^content-length: *(\d+)", head):
            self.pass_bytes(int(length[1]))
        elif re.search(rb"(?im)^transfer-encoding: *chunked", head):
            while line := self.rfile.readline():
                self.upstream.sendall(line)
                size = int(line, 16)
                self.pass_bytes(size + len(b"\r\n"))
                if size == 0:
                    break

    def pass_bytes(self, count: float) -> None:
        while count and (block := self.rfile.read1(int(min(count, BLOCK)))):
            self.upstream.sendall(block)
            count -= len(block)

    def pass_replies(self) -> None:
        with suppress(OSError):
            while block := self.upstream.recv(BLOCK):
                self.trip.answered = min(self.trip.answered, time.monotonic())
                self.connection.sendall(block)
            self.connection.shutdown(socket.SHUT_WR)
