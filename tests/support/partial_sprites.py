"""A server with only the part of the Sprites API that chant's client uses, as its fakes have. It runs no command."""

import base64
import hashlib
from urllib.parse import parse_qs, urlsplit

WEBSOCKET_SALT = "258EAFA5-E914-47DA-95CA-C5AB0DC85B11"
EXIT_0_FRAME = b"\x82\x02\x03\x00"


def partial_sprites():
    """The function that answers its requests."""
    files = {}

    def respond(request):
        url = urlsplit(request.path)
        route, path = url.path.split("/", 4)[4:], parse_qs(url.query).get("path", [""])[0]
        match request.command, route:
            case "POST", []:
                request.reply({"id": "box", "url": "http://box.invalid"}, 201)
            case ("DELETE", []) | ("POST", ["policy/network"]) | ("DELETE", ["fs/delete"]):
                request.reply({})
            case "PUT", ["fs/write"]:
                files[path] = request.body
                request.reply({})
            case "GET", ["fs/read"] if path in files:
                request.reply(files[path])
            case "POST", ["checkpoint"]:
                request.reply({"type": "complete", "data": "Checkpoint v1 created successfully"})
            case "GET", ["exec"]:
                salted = (request.headers["sec-websocket-key"] + WEBSOCKET_SALT).encode()
                accept = base64.b64encode(hashlib.sha1(salted).digest()).decode()
                head = f"HTTP/1.1 101 OK\r\nconnection: upgrade\r\nupgrade: websocket\r\nsec-websocket-accept: {accept}"
                request.wfile.write(f"{head}\r\n\r\n".encode() + EXIT_0_FRAME)
            case _:
                request.reply({"error": "not found"}, 404)

    return respond
