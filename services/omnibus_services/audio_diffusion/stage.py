"""The `audio-diffusion` stage serves any family's text-to-audio model."""

import asyncio
import math
from contextlib import aclosing
from dataclasses import asdict
from typing import Any

from omnibus.client import Client
from omnibus.errors import invalid_field, validate_fields
from omnibus.protocol.frames import Audio, End
from omnibus.protocol.requests.sound import SoundRequest
from omnibus_services.audio_diffusion.adapter import SoundAdapter, SoundCapabilities, SpeechSoundAdapter
from omnibus_services.engine.loading.device import guard_device
from omnibus_services.media.postprocess import postprocess
from omnibus_services.runtime.scheduler import Scheduler
from omnibus_services.runtime.service import Frames, NextInput, Service, refuse_more

MIN_SECONDS = 0.001


class SoundStage:
    stage = "audio-diffusion"

    def __init__(self, adapter: SoundAdapter, client: Client) -> None:
        self.capabilities = asdict(adapter.capabilities)
        self.max_jobs = adapter.max_jobs
        self._adapter = adapter
        self._scheduler = Scheduler()

    async def accept(self, fields: dict[str, Any], next_input: NextInput | None) -> Frames:
        refuse_more(next_input)
        request = validate_fields(SoundRequest, fields)
        seconds = _resolve_seconds(request, capabilities := self._adapter.capabilities)
        await asyncio.to_thread(self._adapter.check, request)
        job = guard_device(self._adapter.generate(request, seconds))
        return postprocess(
            self._scheduler.run(job), request, capabilities.sample_rate, capabilities.channels, seconds
        )


class SoundsFromSpeech:
    """Passes sound requests to the worker's own `tts` service, so both share its model and its batches."""

    stage = SoundStage.stage

    def __init__(self, adapter: SpeechSoundAdapter, speech: Service) -> None:
        self._limits = SoundCapabilities(adapter.sound_rate, 1, adapter.max_sound_seconds)
        self.capabilities = asdict(self._limits)
        self.max_jobs = speech.max_jobs
        self._adapter, self._speech = adapter, speech

    async def accept(self, fields: dict[str, Any], next_input: NextInput | None) -> Frames:
        refuse_more(next_input)
        request, rate = validate_fields(SoundRequest, fields), self._limits.sample_rate
        seconds = _resolve_seconds(request, self._limits)
        speech = self._adapter.speech_fields(request, request.audio_start + seconds)
        frames = _skip_start(await self._speech.accept(speech, None), round(request.audio_start * rate))
        return postprocess(frames, request, rate, seconds=seconds)


async def _skip_start(frames: Frames, samples: int) -> Frames:
    async with aclosing(frames):
        async for frame in frames:
            if isinstance(frame, Audio):
                kept, samples = frame.samples[samples:], max(samples - len(frame.samples), 0)
                if len(kept):
                    yield Audio(samples=kept, sample_rate=frame.sample_rate)
            elif isinstance(frame, End):  # A sound that lasts as long as was asked for is not cut short.
                yield End(usage=frame.usage)


def _resolve_seconds(request: SoundRequest, capabilities: SoundCapabilities) -> float:
    available = capabilities.max_seconds - request.audio_start
    limit = f"This model makes at most {math.floor(capabilities.max_seconds * 1000) / 1000:g} s"
    if available < MIN_SECONDS:
        raise invalid_field("audio_start", f"{limit}. Start before that.")
    seconds = request.audio_length or available
    if seconds < MIN_SECONDS:
        raise invalid_field("audio_length", f"Ask for at least {MIN_SECONDS} s.")
    if seconds - available > 0.5 / capabilities.sample_rate:
        end = request.audio_start + seconds
        raise invalid_field(
            "audio_length",
            f"{limit}, audio_start included, and this would end at {end:g} s. Ask for less.",
        )
    return seconds


create_service = SoundStage  # The registry looks for this name in every stage.
