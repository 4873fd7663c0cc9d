"""The emulator as tests see it: its API, and a relay that records and cuts a client's connections."""

import json
import re
import socket
import threading
import time
from contextlib import suppress
from http.client import HTTPConnection
from pathlib import Path
from urllib.parse import unquote_plus, urlsplit

from support.world import SPRITES_TOKEN


def wait_until(condition, seconds=60):
    """Returns the condition's first true value."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.05)
    return value


def sleepers(duration):
    """How many processes are `sleep DURATION`. Sandboxes share the machine, so pick a duration at random."""
    count = 0
    for path in Path("/proc").glob("[0-9]*/cmdline"):
        with suppress(OSError):
            count += path.read_bytes() == f"sleep\0{duration}\0".encode()
    return count


class Api:
    """The Sprites API, with none of the product's client."""

    def __init__(self, url):
        self.address = urlsplit(url).netloc

    def request(self, method, path, body=None, token=SPRITES_TOKEN):
        """Returns the status and the body. `path` follows `/v1/sprites`."""
        connection = HTTPConnection(self.address, timeout=60)
        headers = {} if token is None else {"Authorization": f"Bearer {token}"}
        try:
            connection.request(method, f"/v1/sprites{path}", None if body is None else json.dumps(body), headers)
            reply = connection.getresponse()
            return reply.status, reply.read()
        finally:
            connection.close()

    def ok(self, method, path, body=None):
        status, reply = self.request(method, path, body)
        assert status < 300, reply
        return reply

    def names(self):
        return [sprite["name"] for sprite in json.loads(self.ok("GET", ""))["sprites"]]

    def policy(self, sprite):
        return json.loads(self.ok("GET", f"/{sprite}/policy/network"))["rules"]

    def read(self, sprite, path):
        """None if the sprite has no such file."""
        status, reply = self.request("GET", f"/{sprite}/fs/read?workingDir=/&path={path}")
        assert status == 200 or (status == 404 and "path" in json.loads(reply)), reply
        return reply if status == 200 else None


class Relay:
    """Passes TCP on to a URL. `sent` and `received` hold each connection's bytes, as the client sees them."""

    def __init__(self, url):
        self.target = (urlsplit(url).hostname, urlsplit(url).port)
        self.listener = socket.create_server(("127.0.0.1", 0))
        self.url = f"http://127.0.0.1:{self.listener.getsockname()[1]}"
        self.sent, self.received, self.sockets = [], [], []
        self.drops_reply = lambda request: False
        threading.Thread(target=self.accept, daemon=True).start()

    def accept(self):
        with suppress(OSError):
            while True:
                self.connect(self.listener.accept()[0], socket.create_connection(self.target))

    def connect(self, client, server):
        sent, received = bytearray(), bytearray()
        self.sent.append(sent)
        self.received.append(received)
        self.sockets += [client, server]
        for end in client, server:
            end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

        def is_dropped():
            return self.drops_reply(requests_in(sent)[-1])

        for args in (client, server, sent, lambda: False), (server, client, received, is_dropped):
            threading.Thread(target=pump, args=args, daemon=True).start()

    def requests(self):
        """Each request's method and decoded URL."""
        return [request for stream in self.sent for request in requests_in(stream)]

    def cut(self):
        hang_up(*self.sockets)

    def close(self):
        for end in self.listener, *self.sockets:
            hang_up(end)
            end.close()


def requests_in(stream):
    lines = re.findall(rb"((?:GET|PUT|POST|DELETE) /v1/\S*) HTTP/1\.1\r\n", bytes(stream))
    return [unquote_plus(line.decode()) for line in lines]


def pump(source, sink, log, is_dropped):
    with suppress(OSError):
        while (data := source.recv(1 << 16)) and not is_dropped():
            log += data
            sink.sendall(data)
    hang_up(source, sink)


def hang_up(*sockets):
    for end in sockets:
        with suppress(OSError):
            end.shutdown(socket.SHUT_RDWR)
