"""The `audio-decoder` stage: any family's vocoder, served in windows as its units come."""

from abc import ABC, abstractmethod
from contextlib import aclosing
from dataclasses import asdict
from typing import Any

from omnibus import Audio, Client, End, SpeechRequest, Usage
from omnibus.errors import invalid_field, validate_fields
from omnibus.protocol.requests.decoders import MAX_CODES, AudioDecoderRequest
from omnibus.voice_store import VoiceStore
from omnibus_services.engine.loading.device import check_finite, guard_device
from omnibus_services.media.postprocess import postprocess
from omnibus_services.runtime.jobs import Call, Job, Listener, Wait
from omnibus_services.runtime.scheduler import Scheduler
from omnibus_services.runtime.service import Frames, NextInput
from omnibus_services.voices.reference_cache import ReferenceCache
from omnibus_services.voices.resolver import VoiceResolver
from omnibus_services.voices.voice import HasVoices, Voice

# In units. A window also pays for its context, so only the first ones, which are waited for, are short.
# They do not follow the load, so that all streams have windows of one shape, and the same samples.
SHORT_WINDOW, LONG_WINDOW = 16, 32


class Vocoder(HasVoices, ABC):
    max_jobs = 32
    sample_rate: int
    units: int  # how many kinds there are

    @abstractmethod
    def lookahead(self, voice: Voice) -> int:
        """How many later units a sample depends on."""

    @abstractmethod
    def window(self, voice: Voice, units: list[int], start: int, stop: int) -> Call:
        """Gives the samples of `units[start:stop]`, as one pass over all the units would."""


class AudioDecoderStage:
    stage = "audio-decoder"

    def __init__(self, vocoder: Vocoder, client: Client) -> None:
        self.capabilities = asdict(vocoder.capabilities) | {"codes": vocoder.units}
        self.max_jobs = vocoder.max_jobs
        self._vocoder = vocoder
        self._resolver = VoiceResolver(vocoder, VoiceStore(client.broker, client.namespace))
        self._scheduler = Scheduler()
        self._reference_cache = ReferenceCache(vocoder.cloner, self._scheduler) if vocoder.cloner else None

    async def accept(self, fields: dict[str, Any], next_input: NextInput | None) -> Frames:
        request = validate_fields(AudioDecoderRequest, fields)
        self._check(request.codes)
        speaker = SpeechRequest(input="", voice=request.voice, ref_audio=request.ref_audio)
        speech = self._speech(request, speaker, await self._resolver.resolve(speaker), next_input)
        return postprocess(speech, request, self._vocoder.sample_rate)

    async def _speech(
        self, request: AudioDecoderRequest, speaker: SpeechRequest, voice: Voice, next_input: NextInput | None
    ) -> Frames:
        if self._reference_cache:
            voice = await self._reference_cache.encode(speaker, voice)
        job = guard_device(
            self._decode(list(request.codes), voice, next_input), "Lower the worker's max_jobs."
        )
        async with aclosing(self._scheduler.run(job, Listener(request.speed))) as frames:
            async for frame in frames:
                yield frame

    def _decode(self, units: list[int], voice: Voice, next_input: NextInput | None) -> Job:
        done, lookahead = 0, self._vocoder.lookahead(voice)
        while next_input or done < len(units):
            stop = done + (SHORT_WINDOW if done < LONG_WINDOW else LONG_WINDOW)
            if next_input and len(units) < stop + lookahead:
                more = yield Wait(next_input)
                if more.text is not None:
                    raise invalid_field("text", "This stage takes its input as `codes`.")
                units += self._check(more.codes or [], len(units))
                next_input = None if more.last else next_input
                continue
            samples = yield self._vocoder.window(voice, units, done, stop := min(stop, len(units)))
            yield Audio(
                samples=check_finite(samples, "Serve it in a wider --dtype."),
                sample_rate=self._vocoder.sample_rate,
            )
            done = stop
        yield End(usage=Usage(input_tokens=len(units)))

    def _check(self, codes: list[int], before: int = 0) -> list[int]:
        if not all(0 <= code < self._vocoder.units for code in codes):
            raise invalid_field("codes", f"This model's units are 0 to {self._vocoder.units - 1}.")
        if before + len(codes) > MAX_CODES:
            raise invalid_field("codes", f"A request may have at most {MAX_CODES} in all.")
        return codes


serving = AudioDecoderStage  # what the registry asks of a stage
