"""Converses, dictates and reads aloud through LiveKit's own classes. See script.py."""

import asyncio
import time

from caller import INSTRUCTIONS, WEATHER, run_until_done, until
from livekit import rtc
from livekit.agents import Agent, AgentSession, function_tool, stt
from livekit.agents.utils import http_context
from livekit.agents.voice import io
from livekit.plugins import openai
from script import KEY, LONG, SHORT, URL, caller, errors, run, running_around

SETTINGS = {"base_url": f"{URL}/v1", "api_key": KEY}


def to_frame(audio):
    return rtc.AudioFrame(audio, 24_000, 1, len(audio) // 2)


class Microphone(io.AudioInput):
    def __init__(self):
        super().__init__(label="caller")
        self._pieces = caller.microphone()

    async def __anext__(self):
        return to_frame(await anext(self._pieces))


class Speaker(io.AudioOutput):
    """Stands where a room's audio track would, and reports how much of each answer it played."""

    def __init__(self):
        super().__init__(
            label="caller", capabilities=io.AudioOutputCapabilities(pause=False), sample_rate=24_000
        )
        self._is_playing = False
        self._draining = None

    async def capture_frame(self, frame):
        await super().capture_frame(frame)
        if not self._is_playing:
            self._is_playing = True
            self.on_playback_started(created_at=time.time())
        caller.play(frame.data.tobytes())

    def flush(self):
        super().flush()
        self._draining = asyncio.create_task(self._drain())

    async def _drain(self):
        await until(lambda: not caller.unplayed)
        self._finish(interrupted=False)
        caller.end_answer()

    def clear_buffer(self):
        if self._is_playing:
            self._finish(interrupted=True)
            caller.stop_playing()

    def _finish(self, interrupted):
        if self._is_playing:
            self._is_playing = False
            self.on_playback_finished(playback_position=caller.seconds_heard, interrupted=interrupted)


async def converse():
    cities = []

    @function_tool
    async def get_weather(city: str) -> str:
        """Get the weather in a city."""
        cities.append(city)
        return WEATHER

    async with http_context.open(), AgentSession(llm=openai.realtime.RealtimeModel(**SETTINGS)) as session:
        session.input.audio, session.output.audio = Microphone(), Speaker()
        session.on("error", lambda event: errors.append(str(event.error)))
        await session.start(Agent(instructions=INSTRUCTIONS, tools=[get_weather]), record=False)
        await caller.converse()
    return {"cities": cities}


async def dictate():
    texts = []

    async def send():
        async for audio in caller.microphone():
            stream.push_frame(to_frame(audio))

    async def receive():
        async for event in stream:
            if event.type in (stt.SpeechEventType.INTERIM_TRANSCRIPT, stt.SpeechEventType.FINAL_TRANSCRIPT):
                texts.append((event.type == stt.SpeechEventType.FINAL_TRANSCRIPT, event.alternatives[0].text))

    async with http_context.open(), openai.STT(use_realtime=True, **SETTINGS) as service:
        service.on("error", lambda event: errors.append(str(event.error)))
        async with service.stream() as stream:
            return await run_until_done(caller.dictate(texts), send(), receive())


async def read_aloud():
    result = {"running": [], "transcripts": []}
    caller.heard.clear()
    for model in ("gpt-4o-mini-tts", "tts-1"):  # The first streams events, and the second bytes.
        speaker = openai.TTS(model=model, **SETTINGS)
        stream = speaker.synthesize(LONG)
        await anext(stream)
        result["running"].append(await running_around(stream.aclose))  # An agent interrupts it by closing it.
        audio = rtc.combine_audio_frames([piece.frame async for piece in speaker.synthesize(SHORT)])
        caller.heard.append(audio.data.tobytes())
        result["transcripts"].append((await openai.STT(**SETTINGS).recognize(audio)).alternatives[0].text)
    return result


run(converse, dictate, read_aloud)
