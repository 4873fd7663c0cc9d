"""What the model gateway adds to a request."""

import json
import shlex
from collections.abc import Iterator
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from statistics import median

from support.world import World

from ..memory import timed_with_peak
from ..report import MB, Row, binary_size, duration, megabytes, verdict
from ..settings import Settings
from ..timing import compare
from ..workspace import new_world, receipt, serving

CLIENT = Path(__file__).parents[1] / "gateway_client.py"
KEY = "dummy-real-key-0123456789"
SMALL_REPLY = 1_000
MOST_ADDED_SECONDS = 0.002
MOST_GROWTH = 8 * MB
EVENT = b'event: content_block_delta\ndata: {"type":"content_block_delta","delta":{"text":"some more words"}}\n\n'
EVENTS = EVENT * 640


class Model(BaseHTTPRequestHandler):
    """Streams `max_tokens` bytes of events at once, to a caller with the real key."""

    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_POST(self) -> None:
        size = json.loads(self.rfile.read(int(self.headers["content-length"])))["max_tokens"]
        self.send_response_only(200 if self.headers["x-api-key"] == KEY else 401)
        self.send_header("content-type", "text/event-stream")
        self.send_header("transfer-encoding", "chunked")
        self.end_headers()
        for start in range(0, size, len(EVENTS)):
            chunk = EVENTS[: size - start]
            self.wfile.write(b"%x\r\n%s\r\n" % (len(chunk), chunk))
        self.wfile.write(b"0\r\n\r\n")


def _client(requests: int, size: int) -> list[str]:
    return ["/usr/bin/python3", "-I", "-S", "-", str(requests), str(size)]


def _first_byte(printed: str) -> float:
    return median(map(float, printed.split()))


def _through_gateway(world: World, requests: int, size: int, *flags: str) -> tuple[float, int]:
    """The median seconds to first byte, and the turn's peak memory."""
    argv = [world.binary, "run", "--json", "--no-dir", "--provider", "anthropic", "--prompt-file", CLIENT, *flags]
    done, peak = timed_with_peak(world, [*argv, f"{shlex.join(_client(requests, size))} > /work/output"])
    assert json.loads(done.stdout)["usage"]["requests"] == requests
    with receipt(world, done.stdout) as folder:
        return _first_byte((folder / "output").read_text()), peak


def gateway(settings: Settings) -> Iterator[Row]:
    requests = settings.gateway_requests
    with new_world() as world, serving(ThreadingHTTPServer(("127.0.0.1", 0), Model)) as url:
        world.env.update(ANTHROPIC_BASE_URL=url, ANTHROPIC_API_KEY=KEY)
        ours, direct = compare(
            settings,
            lambda: _through_gateway(world, requests, SMALL_REPLY)[0],
            lambda: _first_byte(world.call(_client(requests, SMALL_REPLY), input=CLIENT.read_text()).stdout),
        )
        yield Row(
            "Gateway, time to first byte",
            duration(ours),
            f"{duration(direct)}, direct",
            f"adds {duration(ours - direct)}",
            f"adds under {MOST_ADDED_SECONDS * 1000:g} ms",
            verdict(ours - direct < MOST_ADDED_SECONDS),
        )
        world.emulator()
        relayed = _through_gateway(world, requests, SMALL_REPLY, "--backend", "fly")[0]
        yield Row(
            "Gateway by the relay, time to first byte",
            duration(relayed),
            f"{duration(direct)}, direct",
            f"adds {duration(relayed - direct)}",
        )
        small, large = (_through_gateway(world, 1, size)[1] for size in (SMALL_REPLY, settings.bulk_bytes))
        yield Row(
            f"Gateway, peak memory for a {binary_size(settings.bulk_bytes)} reply",
            megabytes(large),
            f"{megabytes(small)}, a 1 kB reply",
            f"{large / small:.2f}x",
            f"flat, within {MOST_GROWTH // MB} MB",
            verdict(large - small <= MOST_GROWTH),
        )
