"""The `tts` stage serves any family's adapter."""

import asyncio
from contextlib import aclosing
from dataclasses import asdict, replace
from typing import Any

from omnibus.client import Client
from omnibus.errors import invalid_field, unsupported_field, validate_fields
from omnibus.protocol.requests.speech import SECOND_RECORDINGS, SpeechRequest
from omnibus.voice_store import VoiceStore
from omnibus_services.media.leading_silence import trim_leading_silence
from omnibus_services.media.postprocess import postprocess
from omnibus_services.runtime.jobs import Listener
from omnibus_services.runtime.scheduler import Scheduler
from omnibus_services.runtime.service import Frames, NextInput
from omnibus_services.runtime.workload import expect_audio
from omnibus_services.tts.adapter import TTSAdapter
from omnibus_services.tts.script import Script
from omnibus_services.voices.reference_cache import ReferenceCache
from omnibus_services.voices.resolver import VoiceResolver
from omnibus_services.voices.voice import Voice

BYTES_PER_SECOND = 15  # Speech covers about this much UTF-8 in any script.


class SpeechStage:
    stage = "tts"

    def __init__(self, adapter: TTSAdapter, client: Client) -> None:
        self.capabilities = asdict(adapter.capabilities)
        self.max_jobs = adapter.max_jobs
        self._adapter = adapter
        self._resolver = VoiceResolver(adapter, VoiceStore(client.broker, client.namespace))
        self._scheduler = Scheduler(
            adapter.threads, adapter.cache_slots, adapter.headroom, adapter.max_call_seconds
        )
        self._reference_cache = ReferenceCache(adapter.cloner, self._scheduler) if adapter.cloner else None

    async def accept(self, fields: dict[str, Any], next_input: NextInput | None) -> Frames:
        request = validate_fields(SpeechRequest, fields)
        taken = self._adapter.capabilities.extra_fields
        for field in (field for field in request.extra_fields if field not in taken):
            raise unsupported_field(field, "This model has no use for it. Leave it out.")
        if not next_input and not request.input.strip() and "ambient_sound" not in taken:
            raise invalid_field("input", "There is no text to speak.")
        self._adapter.check_task(request)
        voice = replace(await self._resolver.resolve(request), second=_second_recording(request))
        self._adapter.check(request, voice)
        expect_audio(request.duration_seconds or len(request.input.encode()) / BYTES_PER_SECOND)
        speech = self._synthesize(
            request, voice, self._adapter.script(request, voice, request.input, next_input)
        )
        rest = request.model_copy(update={"speed": request.speed / self._adapter.own_speed(request)})
        return postprocess(speech, rest, self._adapter.sample_rate(voice))

    async def _synthesize(self, request: SpeechRequest, voice: Voice, script: Script) -> Frames:
        if self._reference_cache:
            voice = await self._reference_cache.encode(request, voice)
        if voice.ref_text and request.normalize:
            transcript = await asyncio.to_thread(self._adapter.prepare_transcript, voice.ref_text)
            voice = replace(voice, ref_text=transcript)
        listener = Listener(request.speed / self._adapter.own_speed(request))
        job = trim_leading_silence(
            self._adapter.speak(request, voice, script, listener),
            lambda: self._adapter.starts_with_pause(script.first_sentence),
            self._adapter.min_first_seconds(request),
        )
        async with aclosing(self._scheduler.run(job, listener)) as frames:
            async for frame in frames:
                yield frame


def _second_recording(request: SpeechRequest) -> Voice | None:
    fields = [field for field in request.extra_fields if field in SECOND_RECORDINGS]
    if len(fields) > 1:
        raise invalid_field(fields[1], f"Send this or `{fields[0]}`, not both.")
    return Voice(sample=getattr(request, fields[0]), field=fields[0]) if fields else None


create_service = SpeechStage  # The registry looks a stage up by this name.
