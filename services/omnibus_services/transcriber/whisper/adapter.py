"""Whisper over a recording of any length, a window at a time."""

import asyncio
from collections.abc import Generator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
import transformers
from transformers.models.whisper.tokenization_whisper import LANGUAGES, TO_LANGUAGE_CODE

from omnibus.encoders import Samples
from omnibus.errors import format_list, quote_text, unsupported_field
from omnibus.protocol.frames import End, Text, Usage
from omnibus.transcripts import TranscriptionRequest
from omnibus_services.engine.kvcache.prefix_cache import PrefixCache
from omnibus_services.engine.loading.device import choose_placement
from omnibus_services.engine.loading.tokenizer import unwrap_tokenizer
from omnibus_services.engine.loading.weights import load_network, silence_logging
from omnibus_services.engine.sampling import SamplingParams
from omnibus_services.media.vad import RATE, may_hold_speech, silent_lead, without_silence
from omnibus_services.runtime.jobs import Call, Job, Wait
from omnibus_services.spec import ModelSpec, loading
from omnibus_services.transcriber.chunker import AudioChunker
from omnibus_services.transcriber.whisper.decoding import Hypothesis, WindowDecoder
from omnibus_services.transcriber.whisper.files import Options, fetch
from omnibus_services.transcriber.whisper.segments import (
    Segment,
    compression_ratio,
    described,
    segments_of,
    span,
)
from omnibus_services.transcriber.whisper.vocabulary import TICK_SECONDS
from omnibus_services.transcriber.whisper.words import spelt_words

TICK = round(TICK_SECONDS * RATE)  # in samples
MAX_PROMPT_TOKENS = 223  # half of the context; of a longer prompt, its end counts
# The makers' thresholds: for a window without speech, and for a text that repeats itself.
NO_SPEECH, UNSURE, REPETITIVE = 0.6, -1.0, 2.4
_TEMPERATURES = (0.0, 0.2, 0.4, 0.6, 0.8)
# A longer window is written with times, asked for or not, since only they show that the model stopped early.
_ONE_TURN = 10 * RATE


@dataclass
class _Hearing:
    """One request under way."""

    request: TranscriptionRequest
    tape: AudioChunker
    slot: int
    language: str | None  # once it is known
    segments: int = 0
    tokens: int = 0


class Whisper:
    def __init__(self, decoder: WindowDecoder, tokenizer: Any, slots: int) -> None:
        self.max_jobs = slots
        self._decoder = decoder
        self._vocabulary = decoder.vocabulary
        self._tokenizer = unwrap_tokenizer(tokenizer)
        self._slots = PrefixCache(slots)
        self.capabilities = {"languages": list(self._vocabulary.languages or ["en"])}

    def check(self, request: TranscriptionRequest) -> None:
        languages = self.capabilities["languages"]
        if _code(request.language) not in (None, *languages):
            problem = (
                f"This model knows {format_list(languages, 100)}, not {quote_text(request.language or '')}."
            )
            raise unsupported_field("language", problem)
        if "word" in request.timestamp_granularities and not self._decoder.alignment_heads:
            problem = "This checkpoint names no alignment heads, so it cannot time words. Ask for `segment`."
            raise unsupported_field("timestamp_granularities", problem)

    def transcribe(self, request: TranscriptionRequest, tape: AudioChunker) -> Job:
        slot, _ = self._slots.acquire()
        hearing = _Hearing(request, tape, slot.index, _code(request.language))
        try:
            while not tape.ended:
                window = tape.window
                skipped = silent_lead(window) if may_hold_speech(window) else len(window)
                settled = skipped or (yield from self._window(hearing, window))
                yield Wait(partial(asyncio.to_thread, tape.advance, settled))
        finally:
            self._slots.release(slot)
        language = hearing.language
        yield End(
            usage=Usage(output_tokens=hearing.tokens, audio_seconds=tape.position / RATE),
            result={"language": language, "language_name": LANGUAGES.get(language)} if language else None,
        )

    def _window(self, hearing: _Hearing, window: Samples) -> Generator[Call | Text, Any, int]:
        """Yields its segments, and gives how many of its samples they settle."""
        heard_as, no_speech = yield Call(partial(self._decoder.hear, hearing.slot), window)
        draft = yield from self._draft(hearing, hearing.language or heard_as, len(window) > _ONE_TURN)
        hearing.tokens += len(draft.tokens)
        if no_speech > NO_SPEECH and draft.mean_logprob < UNSURE:
            return len(window)
        hearing.language = language = hearing.language or heard_as
        segments, ticks = segments_of(draft, self._vocabulary.time_zero, window)
        segments = [segment for segment in segments if self._text(segment.tokens).strip()]
        wants_words = "word" in hearing.request.timestamp_granularities
        if segments and wants_words:
            yield Call(partial(self._time_words, hearing, language, window[: ticks * TICK]), segments)
        offset = hearing.tape.position / RATE
        for segment in segments:
            text = self._text(segment.tokens)
            fields = {
                "id": hearing.segments,
                **described(segment, text, draft, offset),
                "no_speech_prob": no_speech,
            }
            words = [{"word": word, **span(offset, *times)} for word, *times in segment.words]
            yield Text(
                text=text if hearing.segments else text.lstrip(),
                segments=[fields],
                words=words if wants_words else None,
            )
            hearing.segments += 1
        return min(ticks * TICK, len(window))

    def _draft(self, hearing: _Hearing, language: str, long: bool) -> Generator[Call, Any, Hypothesis]:
        """A draft that fills the context has nearly always fallen into a loop, which chance breaks."""
        request = hearing.request
        prompt = self._tokenizer.encode(f" {request.prompt}".rstrip(), add_special_tokens=False).ids
        context = [token for token in prompt if token < self._vocabulary.end][-MAX_PROMPT_TOKENS:]
        timed = long or bool(request.timestamp_granularities)
        for temperature in dict.fromkeys(max(request.temperature, least) for least in _TEMPERATURES):
            opening = self._vocabulary.opening(context, language, request.task, timed)
            draft = yield from self._decoder.write(
                Hypothesis(hearing.slot, opening, timed, SamplingParams(temperature, seed=0))
            )
            if draft.finished or (timed and compression_ratio(self._text(draft.tokens)) < REPETITIVE):
                break
            timed = True  # so that what does not fit can be left to the next window
        return draft

    def _time_words(self, hearing: _Hearing, language: str, window: Samples, segments: list[Segment]) -> None:
        task = hearing.request.task
        written_in = language if task == "transcribe" else "en"
        opening = self._vocabulary.opening([], language, task, timed=False)
        tokens = [token for segment in segments for token in segment.tokens]
        starts = self._decoder.align(hearing.slot, opening, -(-len(window) // TICK), tokens)
        for segment in segments:
            for word, first, after in spelt_words(self._tokenizer, segment.tokens, written_in):
                segment.words.append((word, *without_silence(window, starts[first], starts[after])))
            del starts[: len(segment.tokens)]

    def _text(self, tokens: list[int]) -> str:
        return str(self._tokenizer.decode([token for token in tokens if token < self._vocabulary.end]))


def _code(language: str | None) -> str | None:
    """For a code, with or without its region, or a name in English."""
    name = (language or "auto").lower().replace("_", "-").partition("-")[0]
    return None if name == "auto" else str(TO_LANGUAGE_CODE.get(name, name))


def load(spec: ModelSpec) -> Whisper:
    silence_logging(transformers)
    slots = Options.model_validate(spec.options).max_batch
    placement, folder = choose_placement(spec, gpu_dtype=torch.float16), fetch(spec)
    with loading(folder / "config.json", "Whisper"):
        model = load_network(transformers.WhisperForConditionalGeneration, folder, placement)
        processor = transformers.WhisperProcessor.from_pretrained(folder, trust_remote_code=False)
        decoder = WindowDecoder(model, processor.feature_extractor, placement, slots)
    decoder.hear(0, np.zeros(RATE, np.float32))  # to warm up
    return Whisper(decoder, processor.tokenizer, slots)
