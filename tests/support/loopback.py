"""Small HTTP servers on loopback, which record what they are asked."""

import json
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest


class Handler(BaseHTTPRequestHandler):
    def answer(self):
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.requests.append(self)
        with suppress(ConnectionError):
            self.server.respond(self)

    do_GET = do_POST = do_PUT = do_DELETE = do_CONNECT = answer

    def reply(self, body, status=200, headers=None):
        """Sends bytes or text as they are, and anything else as JSON."""
        body = body if isinstance(body, str | bytes) else json.dumps(body)
        body = body.encode() if isinstance(body, str) else body
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *args):
        pass


class Server(ThreadingHTTPServer):
    request_queue_size = 64

    def __init__(self, respond):
        super().__init__(("127.0.0.1", 0), Handler)
        self.respond, self.requests = respond, []
        self.address = f"127.0.0.1:{self.server_port}"
        self.url = f"http://{self.address}"
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()


@pytest.fixture(name="serve")
def serve_fixture():
    """Starts servers, each with a function that is given the request. They stop when the test ends."""
    servers = []

    def serve(respond=lambda request: request.reply("reached\n")):
        servers.append(Server(respond))
        return servers[-1]

    yield serve
    for server in servers:
        server.shutdown()
        server.server_close()
