"""The `audio-diffusion` stage serves any family's text-to-audio model."""

import asyncio
import math
from dataclasses import asdict
from typing import Any

from omnibus.client import Client
from omnibus.errors import invalid_field, validate_fields
from omnibus.protocol.requests.sound import SoundRequest
from omnibus_services.audio_diffusion.adapter import SoundAdapter
from omnibus_services.engine.loading.device import guard_device
from omnibus_services.media.postprocess import postprocess
from omnibus_services.runtime.scheduler import Scheduler
from omnibus_services.runtime.service import Frames, NextInput, refuse_more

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
        seconds, capabilities = self._resolve_seconds(request), self._adapter.capabilities
        await asyncio.to_thread(self._adapter.check, request)
        job = guard_device(
            self._adapter.generate(request, seconds), "Try again when the worker is less busy."
        )
        return postprocess(
            self._scheduler.run(job), request, capabilities.sample_rate, capabilities.channels, seconds
        )

    def _resolve_seconds(self, request: SoundRequest) -> float:
        capabilities = self._adapter.capabilities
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
