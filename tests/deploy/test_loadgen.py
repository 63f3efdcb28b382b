import struct
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest

from omnibus_deploy.bench import loadgen
from tests.support.responses import DELTA, WAV

LOUD = b"\0\x10"


@pytest.mark.parametrize(
    ("kind", "body", "seconds", "error"),
    [
        ("audio/pcm", LOUD * 24_000, 1, None),
        ("audio/pcm", bytes(48_000), 1, "only silence"),
        ("audio/wav", WAV + LOUD * 16_000, 2, None),
        ("audio/wav", WAV, 0, "no audio"),
        ("audio/mpeg", b"ID3", 0, "audio/mpeg came, where pcm or wav is needed"),
        ("text/event-stream", DELTA, 6 / 48_000, "the events ended without speech.audio.done"),
    ],
    ids=["pcm", "silent", "wav", "empty", "mp3", "cut"],
)
async def test_bench_reads_another_servers_audio(kind, body, seconds, error):
    result = await measure(kind, body)
    assert (result.audio_seconds, result.error) == (pytest.approx(seconds), error)


@pytest.mark.parametrize(
    ("tag", "quiet", "loud"),
    [
        (1, b"\x80", b"\x90"),
        (1, b"\xf0\xff", LOUD),
        (1, b"\xff\xf0\xff", b"\0" + LOUD),
        (3, np.float32(1e-4).tobytes(), np.float32(0.1).tobytes()),
    ],
    ids=["uint8", "int16", "int24", "float32"],
)
async def test_bench_counts_another_servers_leading_silence(tag, quiet, loud):
    layout = struct.pack("<HHIIHH", tag, 2, 1000, 2000 * len(loud), 2 * len(loud), 8 * len(loud))
    result = await measure("audio/wav", WAV[:20] + layout + WAV[36:] + quiet * 120_001 + loud)
    assert 60 <= result.first_audio <= 60 + result.seconds
    assert result.audio_seconds == pytest.approx(60.001)


async def measure(kind, body):
    class Elsewhere(BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            self.wfile.write(f"HTTP/1.0 200 OK\r\nContent-Type: {kind}\r\n\r\n".encode() + body)

    with ThreadingHTTPServer(("127.0.0.1", 0), Elsewhere) as server:
        threading.Thread(target=server.handle_request).start()
        target = loadgen.Target(f"http://127.0.0.1:{server.server_port}", {}, {}, 24_000, 30)
        (result,) = await loadgen.run(target, ["a"], 1, None, 0, lambda: None)
    return result
