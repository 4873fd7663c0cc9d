"""Asks for REQUESTS replies of BYTES each on one connection, and prints each one's seconds to first byte.

It runs in the sandbox too, so it stands alone.
"""

import json
import os
import socket
import sys
import time


def main(requests: int, size: int) -> None:
    authority = os.environ["ANTHROPIC_BASE_URL"].removeprefix("http://")
    host, port = authority.split(":")
    body = json.dumps({"model": "bench", "stream": True, "max_tokens": size, "messages": []})
    request = (
        f"POST /v1/messages HTTP/1.1\r\nhost: {authority}\r\nx-api-key: {os.environ['ANTHROPIC_API_KEY']}\r\n"
        f"content-type: application/json\r\ncontent-length: {len(body)}\r\n\r\n{body}"
    ).encode()
    with socket.create_connection((host, int(port))) as connection, connection.makefile("rb") as reply:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        for _ in range(requests):
            started = time.perf_counter()
            connection.sendall(request)
            head = b"".join(iter(lambda: reply.readline() or sys.exit("the connection closed"), b"\r\n")).lower()
            assert head.startswith(b"http/1.1 200") and b"chunked" in head, head
            # The body's first byte counts, since a gateway could pass the head on and hold the rest.
            reply.peek(1)
            print(time.perf_counter() - started)
            received = 0
            while length := int(reply.readline(), 16):
                received += len(reply.read(length))
                reply.readline()
            reply.readline()
            assert received == size, f"got {received} of {size} bytes"


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
