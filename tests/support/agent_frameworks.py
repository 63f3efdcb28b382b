"""Speaks through Pipecat's and LiveKit's own classes, interrupts each, and saves what came after.

    PYTHON tests/support/agent_frameworks.py URL KEY FOLDER

It runs in an environment of theirs, and so imports nothing of ours.
"""

import asyncio
import json
import sys
import urllib.request
import wave
from pathlib import Path

from livekit import rtc
from livekit.plugins import openai as livekit
from pipecat.frames import frames
from pipecat.pipeline.pipeline import Pipeline
from pipecat.processors.frame_processor import FrameProcessor
from pipecat.services.openai.tts import OpenAIRealtimeTTSService
from pipecat.tests.utils import SleepFrame, run_test

LONG = "This answer goes on and on about bicycles, and nobody wants to hear the end of it. " * 150
SHORT = "The train leaves at seven in the morning."
URL, KEY, FOLDER = sys.argv[1], sys.argv[2], Path(sys.argv[3])


def running():
    request = urllib.request.Request(f"{URL}/v1/workers", headers={"Authorization": f"Bearer {KEY}"})
    cards = json.load(urllib.request.urlopen(request))["data"]
    return sum(card["load"]["running"] for card in cards if card["stage"] == "tts")


def save(name, pcm, rate):
    with wave.open(str(FOLDER / f"{name}.wav"), "wb") as file:
        file.setparams((1, 2, rate, 0, "NONE", ""))
        file.writeframes(pcm)


class Ear(FrameProcessor):
    def __init__(self):
        super().__init__()
        self.heard = [b""]

    async def process_frame(self, frame, direction):
        await super().process_frame(frame, direction)
        if isinstance(frame, frames.TTSAudioRawFrame):
            self.heard[-1] += frame.audio
        elif isinstance(frame, frames.InterruptionFrame):
            self.heard.append(b"")
        await self.push_frame(frame, direction)


async def with_pipecat():
    service, ear = (
        OpenAIRealtimeTTSService(api_key=KEY, base_url=f"{URL.replace('http', 'ws')}/v1/realtime"),
        Ear(),
    )
    script = [frames.TTSSpeakFrame(LONG), SleepFrame(4), frames.InterruptionFrame(), SleepFrame(3)]
    script += [frames.TTSSpeakFrame(SHORT), SleepFrame(5)]
    talking = asyncio.create_task(run_test(Pipeline([service, ear]), frames_to_send=script, start_timeout=30))
    while not ear.heard[0] and not talking.done():
        await asyncio.sleep(0.05)
    before = await asyncio.to_thread(running)
    while len(ear.heard) < 2 and not talking.done():
        await asyncio.sleep(0.05)
    await asyncio.sleep(1)
    after = await asyncio.to_thread(running)
    _, upstream = await talking
    save("pipecat", ear.heard[1], 24_000)
    return {
        "running": [before, after],
        "errors": [str(f) for f in upstream if isinstance(f, frames.ErrorFrame)],
    }


async def with_livekit(model):
    settings = {"base_url": f"{URL}/v1", "api_key": KEY}
    speaker = livekit.TTS(model=model, **settings)
    async with speaker.synthesize(LONG) as stream:  # An agent interrupts it by closing it.
        await anext(stream)
        before = await asyncio.to_thread(running)
    await asyncio.sleep(1)
    after = await asyncio.to_thread(running)
    audio = rtc.combine_audio_frames([piece.frame async for piece in speaker.synthesize(SHORT)])
    save(f"livekit-{model}", audio.data.tobytes(), audio.sample_rate)
    heard = await livekit.STT(**settings).recognize(audio)
    return {"running": [before, after], "errors": [], "heard": heard.alternatives[0].text}


async def main():
    results = {"pipecat": await with_pipecat()}
    for model in ("gpt-4o-mini-tts", "tts-1"):  # The first streams events, and the second bytes.
        results[f"livekit-{model}"] = await with_livekit(model)
    (FOLDER / "results.json").write_text(json.dumps(results))


asyncio.run(main())
