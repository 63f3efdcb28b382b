"""The `tts` stage: any family's adapter, served."""

import asyncio
from contextlib import aclosing
from dataclasses import asdict
from typing import Any

import numpy as np

from omnibus.client import Client
from omnibus.encoders import Samples, to_int16
from omnibus.errors import invalid_field, validated
from omnibus.frames import Audio, End
from omnibus.requests import SpeechRequest
from omnibus.voice_store import VoiceStore
from omnibus_services.runtime.jobs import Listener
from omnibus_services.runtime.scheduler import Scheduler
from omnibus_services.runtime.service import Frames, NextInput
from omnibus_services.tts.adapter import TTSAdapter, Voice
from omnibus_services.tts.casting import Casting
from omnibus_services.tts.script import Script
from omnibus_services.tts.shaping import Shaper

# Text splitters make pieces of punctuation alone, and players choke on an empty file.
SILENCE_SECONDS = 0.1


class SpeechStage:
    stage = "tts"

    def __init__(self, adapter: TTSAdapter, client: Client) -> None:
        self.capabilities = asdict(adapter.capabilities)
        self.max_jobs = adapter.max_jobs
        self._adapter = adapter
        self._casting = Casting(adapter, VoiceStore(client.broker, client.namespace))
        self._scheduler = Scheduler(adapter.threads)

    async def accept(self, fields: dict[str, Any], next_input: NextInput | None) -> Frames:
        request = validated(SpeechRequest, fields)
        if not next_input and not request.input.strip():
            raise invalid_field("input", "There is no text to speak.")
        voice = await self._casting.voice_for(request)
        self._adapter.check(request, voice)
        language = self._adapter.language(request, voice) if request.normalize else None
        return self._speak(request, voice, Script(request.input, next_input, language))

    async def _speak(self, request: SpeechRequest, voice: Voice, script: Script) -> Frames:
        model_rate = self._adapter.sample_rate(voice)
        rate = request.sample_rate or model_rate
        shaper = None
        if (rate, request.speed) != (model_rate, 1):
            shaper = await asyncio.to_thread(Shaper, model_rate, rate, request.speed)
        spoken = 0

        def audio(samples: Samples) -> Audio:
            nonlocal spoken
            spoken += len(samples)
            return Audio(samples=to_int16(samples) if request.dtype == "int16" else samples, sample_rate=rate)

        listener = Listener(request.speed)
        job = self._adapter.speak(request, voice, script, listener)
        async with aclosing(self._scheduler.run(job, listener)) as frames:
            async for frame in frames:
                if isinstance(frame, Audio):
                    yield audio(
                        await asyncio.to_thread(shaper.shape, frame.samples) if shaper else frame.samples
                    )
                elif isinstance(frame, End):
                    if shaper:
                        yield audio(await asyncio.to_thread(shaper.finish))
                    if not spoken:
                        yield audio(np.zeros(round(rate * SILENCE_SECONDS), np.float32))
                    frame.usage.audio_seconds = spoken / rate
                    yield frame


serving = SpeechStage  # what the registry asks of a stage
