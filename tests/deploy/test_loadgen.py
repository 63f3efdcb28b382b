import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from omnibus_deploy.bench import loadgen
from tests.support.responses import DELTA, WAV


@pytest.mark.parametrize(
    ("kind", "body", "seconds", "error"),
    [
        ("audio/pcm", bytes(48_000), 1, None),
        ("audio/wav", WAV + bytes(32_000), 2, None),
        ("audio/wav", WAV, 0, "no audio"),
        ("audio/mpeg", b"ID3", 0, "audio/mpeg came, where pcm or wav is needed"),
        ("text/event-stream", DELTA, 6 / 48_000, "the events ended without speech.audio.done"),
    ],
    ids=["pcm", "wav", "empty", "mp3", "cut"],
)
async def test_bench_reads_another_servers_audio(kind, body, seconds, error):
    class Elsewhere(BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            self.wfile.write(f"HTTP/1.0 200 OK\r\nContent-Type: {kind}\r\n\r\n".encode() + body)

    with ThreadingHTTPServer(("127.0.0.1", 0), Elsewhere) as server:
        threading.Thread(target=server.handle_request).start()
        target = loadgen.Target(f"http://127.0.0.1:{server.server_port}", {}, {}, 24_000, 30)
        (result,) = await loadgen.run(target, ["a"], 1, None, 0, lambda: None)
    assert (result.audio_seconds, result.error) == (pytest.approx(seconds), error)
