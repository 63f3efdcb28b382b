"""A web server that stands in for the host of a caller's media files."""

import gzip
import time
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler

from tests.support.http_server import serve_http

SAMPLE = b"stands for a recording"


class _Files(BaseHTTPRequestHandler):
    """The first part of the path selects the behaviour."""

    def do_GET(self):
        self.server.asked.append(self.path)
        _, kind, *rest = self.path.split("/", 2)
        status = {"to": 302, "loop": 302, "missing": 404}.get(kind, 200)
        self.send_response(status)
        if status == 302:
            self.send_header("Location", rest[0] if rest else "/loop")
        if kind == "packed":
            self.send_header("Content-Encoding", "gzip")
        self.end_headers()
        with suppress(OSError):
            self.wfile.write(gzip.compress(bytes(20_000_000)) if kind == "packed" else SAMPLE)
            while kind in ("endless", "slow", "to"):
                self.wfile.write(bytes(1 if kind == "slow" else 65_536))
                time.sleep(0.05 * (kind == "slow"))


@contextmanager
def file_server():
    """Yield a server, with its `host:port` as `place` and the requested paths as `asked`."""
    with serve_http(_Files) as server:
        server.asked, server.place = [], f"127.0.0.1:{server.server_port}"
        yield server
