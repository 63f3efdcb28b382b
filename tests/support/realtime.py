"""A client of /v1/realtime that checks every event against the types of OpenAI's SDK."""

import asyncio
import base64
import io
import json
import time
from contextlib import asynccontextmanager
from typing import get_args

import numpy as np
import soundfile
import websockets
from openai.types.realtime import RealtimeServerEvent

from omnibus.encoders import to_int16

RATE = 24_000
TRANSCRIPT = "conversation.item.input_audio_transcription"
_TYPES = {
    get_args(schema.model_fields["type"].annotation)[0]: schema
    for schema in get_args(get_args(RealtimeServerEvent)[0])
}


def silence(seconds, rate=RATE):
    """Return a quiet room, since no microphone gives zeros."""
    return np.random.default_rng(0).normal(0, 3e-4, round(seconds * rate)).astype(np.float32)


def encode(samples, subtype="PCM_16"):
    soundfile.write(file := io.BytesIO(), to_int16(samples), RATE, subtype, format="RAW")
    return base64.b64encode(file.getvalue()).decode()


def message(text, role="user", **fields):
    part = {"type": "output_text" if role == "assistant" else "input_text", "text": text}
    return {"type": "message", "role": role, "content": [part], **fields}


def kinds(events):
    """Return the events' types, with each run of one type once."""
    types = [event["type"] for event in events]
    return [kind for index, kind in enumerate(types) if not index or kind != types[index - 1]]


def of_type(events, kind):
    return [event for event in events if event["type"] == kind]


def deltas(events, kind):
    return "".join(event["delta"] for event in of_type(events, f"{kind}.delta"))


def audio_of(events):
    return base64.b64decode(deltas(events, "response.output_audio"), validate=True)


class Call:
    def __init__(self, socket):
        self.socket = socket

    async def send(self, kind, **fields):
        await self.socket.send(json.dumps({"type": kind, **fields}))

    async def until(self, *wanted):
        """Return the events up to one of these types. An `error` that is not wanted fails the test."""
        events = []
        async with asyncio.timeout(120):
            while not events or events[-1]["type"] not in wanted:
                event = json.loads(await self.socket.recv())
                _TYPES[event["type"]].model_validate(event)
                assert event["type"] != "error" or "error" in wanted, event
                events.append(event)
        return events

    async def ask(self, kind, reply, **fields):
        await self.send(kind, **fields)
        return (await self.until(reply))[-1]

    async def refused(self, kind, **fields):
        return (await self.ask(kind, "error", **fields))["error"]

    async def update(self, **session):
        return (await self.ask("session.update", "session.updated", session=session))["session"]

    async def listen_with(self, **fields):
        return await self.update(audio={"input": fields})

    async def so_far(self):
        """Return the events up to the gateway's reply to a message that is sent now."""
        await self.send("session.update", session={})
        return (await self.until("session.updated"))[:-1]

    async def add(self, item, **fields):
        return await self.ask("conversation.item.create", "conversation.item.done", item=item, **fields)

    async def retrieve(self, item_id):
        reply = await self.ask("conversation.item.retrieve", "conversation.item.retrieved", item_id=item_id)
        return reply["item"]

    async def respond(self, **response):
        await self.send("response.create", response=response)
        return await self.until("response.done")

    async def speak(self, *pieces, subtype="PCM_16", live=False):
        """Send the audio in pieces of 100 ms, at once or as a microphone would."""
        samples, step = np.concatenate(pieces), (RATE if subtype == "PCM_16" else 8000) // 10
        started = time.monotonic()
        for number, start in enumerate(range(0, len(samples), step), 1):
            await asyncio.sleep(started + number / 10 - time.monotonic() if live else 0)
            await self.send("input_audio_buffer.append", audio=encode(samples[start : start + step], subtype))


@asynccontextmanager
async def open_call(url, query=""):
    address = f"{url.replace('http', 'ws', 1).removesuffix('/v1')}/v1/realtime?{query}"
    async with websockets.connect(address, max_queue=None) as socket:
        call = Call(socket)
        call.session = (await call.until("session.created"))[0]["session"]
        yield call
