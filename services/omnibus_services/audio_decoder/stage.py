"""The `audio-decoder` stage serves any family's vocoder and decodes in chunks as units arrive."""

from abc import ABC, abstractmethod
from contextlib import aclosing
from dataclasses import asdict
from typing import Any

from omnibus import Audio, Client, End, SpeechRequest, Usage
from omnibus.errors import invalid_field, validate_fields
from omnibus.protocol.requests.decoders import MAX_CODES, AudioDecoderRequest
from omnibus.voice_store import VoiceStore
from omnibus_services.engine.loading.device import check_finite, guard_device
from omnibus_services.media.leading_silence import trim_leading_silence
from omnibus_services.media.postprocess import postprocess
from omnibus_services.runtime.jobs import Call, Job, Listener, Wait
from omnibus_services.runtime.scheduler import Scheduler
from omnibus_services.runtime.service import Frames, NextInput, check_input_kind
from omnibus_services.voices.reference_cache import ReferenceCache
from omnibus_services.voices.resolver import VoiceResolver
from omnibus_services.voices.voice import HasVoices, Voice

# Chunk sizes are in units. Each chunk recomputes its context, so only the first ones, for which the listener
# waits, are short.
# The sizes do not depend on the load, so streams batch together and their samples are reproducible.
SHORT_CHUNK, LONG_CHUNK = 16, 32


class VocoderAdapter(HasVoices, ABC):
    max_jobs = 32
    sample_rate: int
    codebook_size: int  # This is the number of distinct units.

    @abstractmethod
    def lookahead(self, voice: Voice) -> int:
        """Return how many later units a sample depends on."""

    @abstractmethod
    def chunk_call(self, voice: Voice, units: list[int], start: int, stop: int) -> Call:
        """Return a call that decodes `units[start:stop]` exactly as one pass over all the units would."""


class AudioDecoderStage:
    stage = "audio-decoder"

    def __init__(self, vocoder: VocoderAdapter, client: Client) -> None:
        self.capabilities = asdict(vocoder.capabilities) | {"codes": vocoder.codebook_size}
        self.max_jobs = vocoder.max_jobs
        self._vocoder = vocoder
        self._resolver = VoiceResolver(vocoder, VoiceStore(client.broker, client.namespace))
        self._scheduler = Scheduler()
        self._reference_cache = ReferenceCache(vocoder.cloner, self._scheduler) if vocoder.cloner else None

    async def accept(self, fields: dict[str, Any], next_input: NextInput | None) -> Frames:
        request = validate_fields(AudioDecoderRequest, fields)
        self._check_codes(request.codes)
        voice_request = SpeechRequest(input="", voice=request.voice, ref_audio=request.ref_audio)
        speech = self._stream_speech(
            request, voice_request, await self._resolver.resolve(voice_request), next_input
        )
        return postprocess(speech, request, self._vocoder.sample_rate)

    async def _stream_speech(
        self,
        request: AudioDecoderRequest,
        voice_request: SpeechRequest,
        voice: Voice,
        next_input: NextInput | None,
    ) -> Frames:
        if self._reference_cache:
            voice = await self._reference_cache.encode(voice_request, voice)
        job = guard_device(
            self._decode(list(request.codes), voice, next_input), "Lower the worker's max_jobs."
        )
        async with aclosing(
            self._scheduler.run(trim_leading_silence(job), Listener(request.speed))
        ) as frames:
            async for frame in frames:
                yield frame

    def _decode(self, units: list[int], voice: Voice, next_input: NextInput | None) -> Job:
        num_decoded, lookahead = 0, self._vocoder.lookahead(voice)
        while next_input or num_decoded < len(units):
            stop = num_decoded + (SHORT_CHUNK if num_decoded < LONG_CHUNK else LONG_CHUNK)
            if next_input and len(units) < stop + lookahead:
                more = yield Wait(next_input)
                check_input_kind(more, "codes")
                units += self._check_codes(more.codes or [], len(units))
                next_input = None if more.last else next_input
                continue
            samples = yield self._vocoder.chunk_call(voice, units, num_decoded, stop := min(stop, len(units)))
            yield Audio(
                samples=check_finite(samples, "Serve it in a wider --dtype."),
                sample_rate=self._vocoder.sample_rate,
            )
            num_decoded = stop
        yield End(usage=Usage(input_tokens=len(units)))

    def _check_codes(self, codes: list[int], num_received: int = 0) -> list[int]:
        if not all(0 <= code < self._vocoder.codebook_size for code in codes):
            raise invalid_field("codes", f"This model's units are 0 to {self._vocoder.codebook_size - 1}.")
        if num_received + len(codes) > MAX_CODES:
            raise invalid_field("codes", f"A request may have at most {MAX_CODES} in all.")
        return codes


create_service = AudioDecoderStage  # The registry looks for this name in every stage.
