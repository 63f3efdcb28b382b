"""Serves an omni model as text-to-speech, by having its thinker read the text aloud."""

import asyncio
from contextlib import aclosing
from typing import Any

from omnibus import Audio, ChatRequest, Client, End, OmnibusError, SpeechRequest, Usage
from omnibus.errors import format_list, invalid_field, unsupported_field, validate_fields
from omnibus.marks import Pause, Style
from omnibus_services.pipeline.omni_base import AUDIO_FORMAT_FIELDS, OmniModel, OmniService, refuse_fields
from omnibus_services.runtime.service import Frames, NextInput
from omnibus_services.text.forced_aligner import Aligner, Aligners, Placement, SpokenSegment
from omnibus_services.text.languages import language_code
from omnibus_services.text.lexicon import Lexicon
from omnibus_services.text.stream import SEGMENT_BYTES, TextStream
from omnibus_services.text.styles import check_marks, join_ends, pause_frames, styled, voice_label
from omnibus_services.text.words import Word, spoken_text


class SpeechService(OmniService):
    stage = "tts"

    def __init__(self, model: OmniModel, client: Client) -> None:
        super().__init__(model, client)
        self._aligners = Aligners(client)
        self._lexicon = Lexicon({})

    def use_lexicon(self, lexicon: Lexicon) -> None:
        self._lexicon = lexicon

    async def accept(self, fields: dict[str, Any], next_input: NextInput | None) -> Frames:
        request = validate_fields(SpeechRequest, fields)
        if not next_input and not request.input.strip():
            raise invalid_field("input", "There is no text to speak.")
        refuse_fields(request, "speaker_embedding", "extra_params", "max_new_tokens", *request.extra_fields)
        if request.spoken_opening:
            raise unsupported_field("opening", "This model samples no voice, so it takes no frames.")
        if language_code(request.language) not in (None, *self._model.languages):
            raise unsupported_field("language", f"This model speaks {format_list(self._model.languages)}.")
        language = (language_code(request.language) or "und") if request.normalize else None
        stream = await asyncio.to_thread(
            TextStream,
            request.input,
            next_input,
            language,
            voice_marks=request.has_voice_marks,
            ssml=request.ssml,
        )
        stream.normalizer.lexicon = self._lexicon
        voices = await asyncio.to_thread(check_marks, request, stream.marked_text)
        aligner = await self._aligners.create() if request.word_timestamps else None
        speech = self._speak(request, stream, list(voices), aligner)
        return aligner.with_words(speech) if aligner else speech

    async def _speak(
        self, request: SpeechRequest, stream: TextStream, voices: list[str | None], aligner: Aligner | None
    ) -> Frames:
        for name in voices:
            silence = await self._fan_out.check_voice(_decoder_fields(styled(request, Style(name))))
        rate, seconds, ends = silence[0].sample_rate, 0.0, [End(usage=Usage(input_tokens=0, output_tokens=0))]
        async for style, part in stream.parts(SEGMENT_BYTES):
            own = styled(request, style)
            if isinstance(part, Pause):
                for audio in pause_frames(part, own.speed, rate):
                    seconds += audio.seconds
                    yield Audio(samples=audio.samples.astype(request.dtype), sample_rate=rate)
                continue
            speech = self._read_aloud(own, part)
            if aligner:
                speech = aligner.collect(
                    speech, Placement(seconds, 1, voice_label(request, style), stream.normalizer.language)
                )
            async with aclosing(speech) as frames:
                async for frame in frames:
                    if isinstance(frame, Audio):
                        seconds += frame.seconds
                        yield frame
                    elif isinstance(frame, End):
                        ends.append(frame)
        for audio in () if seconds else silence:
            seconds += audio.seconds
            yield audio
        end = join_ends(ends)
        usage = Usage(
            input_tokens=end.usage.input_tokens, output_tokens=end.usage.output_tokens, audio_seconds=seconds
        )
        yield End(finish_reason=end.finish_reason, usage=usage)

    async def _read_aloud(self, request: SpeechRequest, words: list[Word]) -> Frames:
        fields = self._model.read_aloud_fields(spoken_text(words), request.instructions)
        chat = ChatRequest.parse(fields | {"modalities": ["audio"], "seed": request.seed})
        async with aclosing(self._fan_out.answer(chat, _decoder_fields(request))) as frames:
            async for frame in frames:
                if isinstance(frame, End) and not frame.usage.audio_seconds:
                    raise OmnibusError("internal", "The model answered without speech. Try another seed.")
                yield frame
        yield SpokenSegment(words=words)


def _decoder_fields(request: SpeechRequest) -> dict[str, Any]:
    """The speaker is always named, or the thinker would choose anew for each segment."""
    fields = request.model_dump(include={"ref_audio", "volume_multiplier", *AUDIO_FORMAT_FIELDS})
    return fields | {"voice": request.voice or "default"}
