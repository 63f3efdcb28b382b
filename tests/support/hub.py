"""A stand-in for the Hugging Face hub: it serves folders as repositories, and can ask for a token."""

import hashlib
import json
import re
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler

from tests.support.http_server import serve_http

COMMIT = "1" * 40


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        api, name, rest = re.fullmatch(r"(/api/models)?/([^/]+/[^/?]+)([^?]*).*", self.path).groups()
        if not (folder := self.server.repositories.get(name)):
            return self.reply(404, {"X-Error-Code": "RepoNotFound"})
        files = {str(path.relative_to(folder)): path for path in folder.rglob("*") if path.is_file()}
        if api and rest.startswith("/tree"):
            if COMMIT not in rest and "/main" not in rest:
                return self.reply(404, {})
            listing = [
                {"type": "file", "path": file, "size": path.stat().st_size, "oid": _digest(path.read_bytes())}
                for file, path in files.items()
            ]
            return self.reply(200, {}, json.dumps(listing).encode())
        if api:
            about = {
                "id": name,
                "sha": self.server.listed_commit,
                "siblings": [{"rfilename": file} for file in files],
            }
            return self.reply(200, {}, json.dumps(about).encode())
        if self.server.token and self.headers["Authorization"] != f"Bearer {self.server.token}":
            return self.reply(401, {"X-Error-Code": "GatedRepo"})
        if not (path := files.get(rest.split("/", 3)[3])):
            return self.reply(404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": COMMIT})
        self.server.asked.add(rest.split("/", 3)[3])
        content = path.read_bytes()
        headers = {"X-Repo-Commit": COMMIT, "ETag": f'"{_digest(content)}"'}
        return self.reply(200, headers, self.server.in_transit(content))

    do_HEAD = do_GET  # noqa: N815

    def reply(self, status, headers, body=b""):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)


def _digest(content):
    """The hub hashes a small file as git does, and a large one as Git LFS does."""
    if len(content) > 100_000:
        return hashlib.sha256(content).hexdigest()
    return hashlib.sha1(b"blob %d\0%b" % (len(content), content)).hexdigest()


@contextmanager
def hub(repositories, cache, token=None):
    """Yield a server, whose `environment` points a process at it with an empty cache and no token."""
    with serve_http(_Handler) as server:
        server.repositories, server.token, server.asked = repositories, token, set()
        server.listed_commit, server.in_transit = COMMIT, bytes  # A test may damage files in transit.
        address = f"http://127.0.0.1:{server.server_port}"
        server.environment = {
            "HF_ENDPOINT": address,
            "HF_HOME": str(cache),
            "HF_HUB_CACHE": str(cache),
            "HF_TOKEN": "",
        }
        yield server
