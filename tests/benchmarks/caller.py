"""A caller on /v1/realtime who speaks into an open microphone, and notes when each answer is heard."""

import asyncio
import base64
import time
from contextlib import asynccontextmanager
from dataclasses import dataclass

import numpy as np

from omnibus.playback import first_audible
from tests.benchmarks.listeners import Heard
from tests.support.realtime import RATE, encode, silence
from tests.support.recordings import said

_PIECE_SAMPLES = RATE // 50
_AUDIO = "response.output_audio.delta"


def spoken(text):
    """Return the text in Piper's voice, from its first audible sample to its last."""
    samples = said(text, RATE)
    return samples[first_audible(samples) : len(samples) - first_audible(samples[::-1])]


@dataclass
class Answer:
    delay: float  # This runs from the last spoken sample to the first audible one.
    seconds: float
    gaps: int
    prompt_tokens: int


class Caller:
    def __init__(self, call):
        self.call = call
        self.seconds_sent = 0.0
        self.was_cut = False  # The gateway has dropped some of the history since this was last cleared.

    async def ask(self, question, live=True):
        """Return the answer, once all of it has arrived. Its delay means something only if `live`."""
        speech = np.concatenate([silence(0.5), spoken(question)])
        if not live:
            await self._append(np.concatenate([speech, silence(0.8)]))
            return await self._listen(Heard())
        async with self._microphone(speech) as started:
            heard = Heard()
            heard.requested_at = started + len(speech) / RATE
            return await self._listen(heard)

    async def interrupt(self, question, interruption, wait_until_idle):
        """Speak over an answer, and return the seconds to `speech_started`, `response.done` and idleness."""
        async with self._microphone(np.concatenate([silence(0.5), spoken(question)])):
            item_id = (await self.call.until(_AUDIO))[-1]["item_id"]
        heard_at, pause = time.perf_counter(), 0.5
        async with self._microphone(np.concatenate([silence(pause), spoken(interruption)])) as started:
            await self.call.until("input_audio_buffer.speech_started")
            noticed, idle = time.perf_counter(), asyncio.create_task(wait_until_idle())
            played = {
                "item_id": item_id,
                "content_index": 0,
                "audio_end_ms": int(1000 * (noticed - heard_at)),
            }
            await self.call.send("conversation.item.truncate", **played)
            response, done = (await self.call.until("response.done"))[-1]["response"], time.perf_counter()
            assert response["status"] == "cancelled", response
            return [at - started - pause for at in (noticed, done, await idle)]

    async def skip(self, seconds):
        """Send this much of a quiet room at once, as if an answer had been played out meanwhile."""
        await self._append(silence(seconds))

    async def _listen(self, heard):
        while True:
            events = await self.call.until(_AUDIO, "response.done")
            self.was_cut |= any(event["type"] == "conversation.item.deleted" for event in events)
            if events[-1]["type"] == _AUDIO:
                heard.note(np.frombuffer(base64.b64decode(events[-1]["delta"]), "<i2"), RATE)
            elif (response := events[-1]["response"])["status"] == "cancelled":
                raise AssertionError(f"A question was taken for two turns: {response}")
            else:
                assert heard.first_audio is not None, response
                self.was_cut |= any(
                    e["type"] == "conversation.item.deleted" for e in await self.call.so_far()
                )
                return Answer(heard.first_audio, heard.seconds, heard.gaps, response["usage"]["input_tokens"])

    @asynccontextmanager
    async def _microphone(self, speech):
        """Send each 20 ms once it has passed, and a quiet room after the speech. Yield when it started."""
        samples, started = np.concatenate([speech, silence(60)]), time.perf_counter()

        async def send():
            for stop in range(_PIECE_SAMPLES, len(samples), _PIECE_SAMPLES):
                await asyncio.sleep(started + stop / RATE - time.perf_counter())
                await self._append(samples[stop - _PIECE_SAMPLES : stop])
            raise TimeoutError("No answer came within a minute.")

        async with asyncio.TaskGroup() as tasks:
            sending = tasks.create_task(send())
            yield started
            sending.cancel()

    async def _append(self, samples):
        self.seconds_sent += len(samples) / RATE
        for start in range(0, len(samples), RATE):
            await self.call.send("input_audio_buffer.append", audio=encode(samples[start : start + RATE]))
