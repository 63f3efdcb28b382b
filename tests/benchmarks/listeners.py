"""Listeners that note when each piece of audio reaches them."""

import asyncio
import json
import time

import numpy as np

from omnibus.playback import Playback


class Heard(Playback):
    def __init__(self):
        super().__init__(time.perf_counter())
        self.ended_at = self.requested_at

    def note(self, samples, sample_rate):
        self.ended_at = time.perf_counter()
        self.add_audio(samples, sample_rate, self.ended_at)

    @property
    def took(self):
        return self.ended_at - self.requested_at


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
        heard.note(np.frombuffer(await reader.readexactly(size + 2), "<i2", size // 2), rate)
    writer.close()
    assert heard.first_audio is not None, "The reply held nothing audible."
    return heard
