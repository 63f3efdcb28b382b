"""The `tts` stage serves any family's adapter."""

import asyncio
from contextlib import aclosing
from dataclasses import asdict, replace
from typing import Any

from omnibus.client import Client
from omnibus.errors import OmnibusError, SetupError, invalid_field, unsupported_field, validate_fields
from omnibus.marks import Style
from omnibus.protocol.frames import End, Text
from omnibus.protocol.requests.speech import SECOND_RECORDINGS, SpeechRequest, SpokenText
from omnibus.text import SPOKEN_BYTES_PER_SECOND
from omnibus.voice_store import VoiceStore
from omnibus.word_times import place_words
from omnibus_services.media.leading_silence import trim_leading_silence
from omnibus_services.media.postprocess import postprocess
from omnibus_services.runtime.jobs import Listener
from omnibus_services.runtime.scheduler import Scheduler
from omnibus_services.runtime.service import Frames, NextInput
from omnibus_services.runtime.workload import expect_audio
from omnibus_services.text.forced_aligner import Aligner, Aligners, Placement
from omnibus_services.text.lexicon import Lexicon
from omnibus_services.text.styles import check_marks, check_voice_count, join_ends, styled, voice_label
from omnibus_services.tts.adapter import TTSAdapter
from omnibus_services.tts.script import Run, Script
from omnibus_services.voices.reference_cache import ReferenceCache
from omnibus_services.voices.resolver import VoiceResolver
from omnibus_services.voices.voice import Voice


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
        self._aligners = Aligners(client)
        self._lexicon = Lexicon({})

    def use_lexicon(self, lexicon: Lexicon) -> None:
        """Take the stack's lexicon, unless the default voice cannot say one of its entries."""
        voice = Voice(name=next(iter(self._adapter.capabilities.own_speakers), None))
        for entry in (entry for entry in lexicon.entries if entry.kind == "ipa"):
            try:
                self._adapter.check_ipa(voice, entry.value)
            except OmnibusError as error:
                problem = error.message.removeprefix("input: ")
                raise SetupError(f"[lexicon] {entry.written}: {problem}") from None
        self._lexicon = lexicon

    async def accept(self, fields: dict[str, Any], next_input: NextInput | None) -> Frames:
        request, adapter = validate_fields(SpeechRequest, fields), self._adapter
        taken = adapter.capabilities.extra_fields
        for field in (field for field in request.extra_fields if field not in taken):
            raise unsupported_field(field, "This model has no use for it. Leave it out.")
        if not next_input and not request.input.strip() and "ambient_sound" not in taken:
            raise invalid_field("input", "There is no text to speak.")
        adapter.check_task(request)
        voices: dict[str | None, Voice] = {}
        voice = await self._find_voice(request, None, voices)
        if adapter.reads_text and (request.ssml or "[" in request.input):
            script = await asyncio.to_thread(adapter.script, request, voice, request.input, next_input)
            marked = await asyncio.to_thread(check_marks, request, script.marked_text)
            for name, pronunciations in marked.items():
                voice = await self._find_voice(request, name, voices)
                await asyncio.to_thread(self._check_pronunciations, voice, pronunciations)
        else:
            script = adapter.script(request, voice, request.input, next_input)
        if adapter.reads_text:
            script.normalizer.lexicon = self._lexicon
        expect_audio(request.duration_seconds or len(request.input.encode()) / SPOKEN_BYTES_PER_SECOND)
        if not request.word_timestamps or adapter.capabilities.times_words:
            return self._speak_runs(request, voices, script)
        aligner = await self._aligners.create()
        return aligner.with_words(self._speak_runs(request, voices, script, aligner))

    def _check_pronunciations(self, voice: Voice, pronunciations: set[str]) -> None:
        for ipa in pronunciations:
            self._adapter.check_ipa(voice, ipa)

    async def _find_voice(
        self, request: SpeechRequest, name: str | None, found: dict[str | None, Voice]
    ) -> Voice:
        """Return the voice that a mark names, or else the request's own. `found` keeps each one."""
        if name not in found:
            check_voice_count(len(found) + 1)
            request = styled(request, Style(name))
            voice = replace(await self._resolver.resolve(request), second=_second_recording(request))
            self._adapter.check(request, voice)
            found[name] = voice
        return found[name]

    async def _speak_runs(
        self,
        request: SpeechRequest,
        voices: dict[str | None, Voice],
        script: Script,
        aligner: Aligner | None = None,
    ) -> Frames:
        """Speak each run of one voice and rate as a job of its own, and join them into one reply."""
        adapter, listener, ends = self._adapter, Listener(), list[End]()
        seconds, fields = 0.0, {"sample_rate": request.sample_rate or adapter.sample_rate(voices[None])}
        if request.has_voice_marks:
            await script.wait_for_part()  # The text may open with a mark.
        while not ends or script.has_more:
            style = script.style
            voice = await self._find_voice(request, style.voice, voices)
            own = styled(request, style).model_copy(update=fields)
            own_speed, rate = adapter.own_speed(own), adapter.sample_rate(voice)
            listener.speed = own.speed / own_speed
            language = script.normalizer.language = adapter.language(own, voice) if own.normalize else None
            script.start_run(Run(style, rate, own.speed, own_speed, marks_segments=bool(aligner)))
            label = voice_label(request, style, voice.name)
            speech = self._synthesize(own, voice, script, listener)
            if aligner:
                speech = aligner.collect(speech, Placement(seconds, listener.speed, label, language))
            rest = own.model_copy(update={"speed": listener.speed})
            async with aclosing(postprocess(speech, rest, rate, levelled=adapter.levelled)) as frames:
                async for frame in frames:
                    if isinstance(frame, End):
                        ends.append(end := frame)
                    else:
                        yield place_words(frame, seconds, label) if isinstance(frame, Text) else frame
            seconds += end.usage.audio_seconds or 0
            fields |= _carried_over(own, end)
            if fields.get("max_new_tokens") == 0 and script.has_more:
                end.finish_reason = "length"
                break
        yield join_ends(ends)

    async def _synthesize(
        self, request: SpeechRequest, voice: Voice, script: Script, listener: Listener
    ) -> Frames:
        if self._reference_cache:
            voice = await self._reference_cache.encode(request, voice)
        if voice.ref_text and request.normalize:
            transcript = await asyncio.to_thread(self._adapter.prepare_transcript, voice.ref_text)
            voice = replace(voice, ref_text=transcript)
        job = trim_leading_silence(
            self._adapter.speak(request, voice, script, listener),
            lambda: script.opens_with_pause or self._adapter.starts_with_pause(script.first_sentence),
            self._adapter.min_first_seconds(request),
        )
        async with aclosing(self._scheduler.run(job, listener)) as frames:
            async for frame in frames:
                yield frame


def _carried_over(request: SpeechRequest, end: End) -> dict[str, Any]:
    """Return what a run leaves to the next: the frames that it may still generate, and a sampled voice."""
    fields: dict[str, Any] = {}
    if request.max_new_tokens:
        fields["max_new_tokens"] = max(request.max_new_tokens - (end.usage.output_tokens or 0), 0)
    if end.result and "opening" in end.result:
        fields["opening"] = [SpokenText.model_validate(spoken) for spoken in end.result["opening"]]
    return fields


def _second_recording(request: SpeechRequest) -> Voice | None:
    fields = [field for field in request.extra_fields if field in SECOND_RECORDINGS]
    if len(fields) > 1:
        raise invalid_field(fields[1], f"Send this or `{fields[0]}`, not both.")
    return Voice(sample=getattr(request, fields[0]), field=fields[0]) if fields else None


create_service = SpeechStage  # The registry looks a stage up by this name.
