"""Listeners that note when each piece of audio reaches them."""

import asyncio
import json
import time
from dataclasses import dataclass, field

from omnibus.playback import Playback


@dataclass
class Heard:
    requested_at: float = field(default_factory=time.perf_counter)
    pieces: list = field(default_factory=list)  # Each piece has its arrival time and its seconds of audio.

    def note(self, seconds):
        self.pieces.append((time.perf_counter(), seconds))

    @property
    def first_audio(self):
        return self.pieces[0][0] - self.requested_at

    @property
    def took(self):
        return self.pieces[-1][0] - self.requested_at

    @property
    def seconds(self):
        return sum(seconds for _, seconds in self.pieces)

    @property
    def gaps(self):
        playback = Playback(self.requested_at)
        for arrival, seconds in self.pieces:
            playback.add_audio(seconds, arrival)
        return playback.gaps


async def listen(port, model, text, **fields):
    """Make one request over a new connection. It uses a bare socket, to leave the cores to the server."""
    heard = Heard()
    body = json.dumps({"model": model, "input": text, "response_format": "pcm", **fields}).encode()
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    writer.write(
        b"POST /v1/audio/speech HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n" % len(body) + body
    )
    status, *lines = (await reader.readuntil(b"\r\n\r\n")).decode().strip().split("\r\n")
    assert " 200 " in status, status
    rate = int(dict(line.split(": ", 1) for line in lines)["x-sample-rate"])
    while size := int(await reader.readline(), 16):
        await reader.readexactly(size + 2)
        heard.note(size / 2 / rate)
    writer.close()
    return heard
