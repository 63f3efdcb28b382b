"""Reads the gateway's responses, and holds samples of them."""

import asyncio
import json
from contextlib import asynccontextmanager

import websockets

MEDIA_TYPES = {
    "wav": "audio/wav",
    "mp3": "audio/mpeg",
    "opus": "audio/ogg",
    "aac": "audio/aac",
    "flac": "audio/flac",
    "mulaw": "audio/basic",
    "alaw": "audio/pcma",
}
WAV = b"RIFF\xff\xff\xff\xffWAVEfmt \x10\0\0\0\1\0\1\0\x40\x1f\0\0\x80\x3e\0\0\2\0\x10\0data\xff\xff\xff\xff"
DELTA = b'data: {"type": "speech.audio.delta", "audio": "AAAAAAAA"}\n\n'


def events(text):
    blocks = [block.split("\n") for block in text.split("\n\n") if block]
    parsed = [json.loads(data.removeprefix("data: ")) for _, data in blocks]
    assert [name for name, _ in blocks] == [f"event: {event['type']}" for event in parsed]
    return parsed


class SocketClient:
    def __init__(self, socket):
        self.socket = socket

    async def send(self, kind, **fields):
        await self.socket.send(json.dumps({"type": kind, **fields}))

    async def until(self, kind):
        got = []
        async with asyncio.timeout(20):
            while not got or isinstance(got[-1], bytes) or got[-1]["type"] != kind:
                message = await self.socket.recv()
                got.append(message if isinstance(message, bytes) else json.loads(message))
        return got


@asynccontextmanager
async def speech_socket(url):
    """Connect to /v1/audio/speech/stream of the gateway at this HTTP address."""
    address = f"ws{url.removeprefix('http')}/v1/audio/speech/stream"
    async with websockets.connect(address, max_size=None) as socket:
        yield SocketClient(socket)
