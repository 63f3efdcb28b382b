"""Transcribes a recording of any length with Whisper, one window at a time."""

import asyncio
from collections.abc import Generator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
import transformers
from transformers.models.whisper.tokenization_whisper import LANGUAGES

from omnibus.encoders import Samples
from omnibus.errors import format_list, quote_text, unsupported_field
from omnibus.protocol.frames import End, Text, Usage
from omnibus.transcripts import TranscriptionRequest
from omnibus_services.engine.loading.device import choose_placement
from omnibus_services.engine.loading.tokenizer import unwrap_tokenizer
from omnibus_services.engine.loading.weights import load_network, silence_logging
from omnibus_services.engine.sampling import SamplingParams
from omnibus_services.media.vad import SAMPLE_RATE, leading_silence, may_contain_speech
from omnibus_services.runtime.jobs import Call, Job, Until, Wait
from omnibus_services.spec import ModelSpec
from omnibus_services.text.languages import language_code
from omnibus_services.transcriber.chunker import AudioChunker
from omnibus_services.transcriber.whisper.decoding import Hypothesis, WindowDecoder
from omnibus_services.transcriber.whisper.files import Options, fetch
from omnibus_services.transcriber.whisper.forced_alignment import force_align
from omnibus_services.transcriber.whisper.segments import (
    Segment,
    compression_ratio,
    segment_fields,
    split_segments,
    time_span,
)
from omnibus_services.transcriber.whisper.vocabulary import TICK_SECONDS
from omnibus_services.transcriber.whisper.words import WordAligner, split_words, strip_punctuation

TICK_SAMPLES = round(TICK_SECONDS * SAMPLE_RATE)
MAX_PROMPT_TOKENS = 223  # This is half of the context. A longer prompt keeps its end.
# These are OpenAI's thresholds for a window without speech, and for text that repeats itself.
NO_SPEECH_THRESHOLD = 0.6
LOGPROB_THRESHOLD = -1.0
COMPRESSION_RATIO_THRESHOLD = 2.4
_TEMPERATURES = (0.0, 0.2, 0.4, 0.6, 0.8)
# A longer window is always decoded with timestamps, since only they show that the model stopped early.
_MAX_SAMPLES_WITHOUT_TIMESTAMPS = 10 * SAMPLE_RATE


@dataclass
class _RequestState:
    request: TranscriptionRequest
    chunker: AudioChunker
    language: str | None  # This is None until the language is known.
    slot: int = 0  # Each window takes a slot anew.
    num_segments: int = 0
    num_output_tokens: int = 0


class WhisperAdapter:
    def __init__(self, decoder: WindowDecoder, tokenizer: Any, max_jobs: int) -> None:
        self.max_jobs, self.cache_slots = max_jobs, decoder.engine.size.slots
        self._decoder = decoder
        self._vocabulary = decoder.vocabulary
        self._tokenizer = unwrap_tokenizer(tokenizer)
        self._aligner = WordAligner(decoder, self._tokenizer)
        self.capabilities: dict[str, Any] = {
            "languages": list(self._vocabulary.languages or ["en"]),
            "word_timestamps": bool(decoder.alignment_heads),
        }

    def check(self, request: TranscriptionRequest) -> None:
        languages = self.capabilities["languages"]
        if _whisper_language(request.language) not in (None, *languages):
            problem = (
                f"This model knows {format_list(languages, 100)}, not {quote_text(request.language or '')}."
            )
            raise unsupported_field("language", problem)
        if "word" in request.timestamp_granularities and not self._decoder.alignment_heads:
            problem = "This checkpoint names no alignment heads, so it cannot time words. Ask for `segment`."
            raise unsupported_field("timestamp_granularities", problem)
        if request.words and not self._decoder.alignment_heads:
            raise unsupported_field(
                "words", "This checkpoint names no alignment heads, so it cannot time words."
            )

    def transcribe(self, request: TranscriptionRequest, chunker: AudioChunker) -> Job:
        if request.words:
            language = _whisper_language(request.language)
            yield from force_align(self._decoder, self._aligner, chunker, request.words, language)
            return
        state = _RequestState(request, chunker, _whisper_language(request.language))
        while not chunker.ended:
            window = chunker.window
            skipped = leading_silence(window) if may_contain_speech(window) else len(window)
            with self._decoder.engine.claim_slot() as state.slot:
                consumed = skipped or (yield from self._transcribe_window(state, window))
            yield Wait(partial(asyncio.to_thread, chunker.advance, consumed))
        language = state.language  # OpenAI's API names it as Whisper's own table does.
        yield End(
            usage=Usage(output_tokens=state.num_output_tokens, audio_seconds=chunker.position / SAMPLE_RATE),
            result={"language": language, "language_name": LANGUAGES.get(language)} if language else None,
        )

    def _transcribe_window(
        self, state: _RequestState, window: Samples
    ) -> Generator[Call | Until | Text, Any, int]:
        """Yield a window's segments, and return how many of its samples they cover."""
        detected_language, no_speech_prob = yield Call(partial(self._decoder.encode, state.slot), window)
        hypothesis = yield from self._decode_with_fallback(
            state, state.language or detected_language, len(window) > _MAX_SAMPLES_WITHOUT_TIMESTAMPS
        )
        state.num_output_tokens += len(hypothesis.tokens)
        if no_speech_prob > NO_SPEECH_THRESHOLD and hypothesis.mean_logprob < LOGPROB_THRESHOLD:
            return len(window)
        state.language = language = state.language or detected_language
        segments, ticks = split_segments(hypothesis, self._vocabulary.timestamp_begin, window)
        segments = [segment for segment in segments if self._detokenize(segment.tokens).strip()]
        wants_words = "word" in state.request.timestamp_granularities
        if segments and wants_words:
            yield Call(partial(self._align_words, state, language, window[: ticks * TICK_SAMPLES]), segments)
        offset = state.chunker.position / SAMPLE_RATE
        for segment in segments:
            text = self._detokenize(segment.tokens)
            fields = {
                "id": state.num_segments,
                **segment_fields(segment, text, hypothesis, offset),
                "no_speech_prob": no_speech_prob,
            }
            words = [{"word": word, **time_span(offset, *times)} for word, *times in segment.words]
            yield Text(
                text=text if state.num_segments else text.lstrip(),
                segments=[fields],
                words=words if wants_words else None,
            )
            state.num_segments += 1
        return min(ticks * TICK_SAMPLES, len(window))

    def _decode_with_fallback(
        self, state: _RequestState, language: str, needs_timestamps: bool
    ) -> Generator[Call | Until, Any, Hypothesis]:
        """Decode a window with temperature fallback.

        A hypothesis that fills the context has nearly always fallen into a loop, which sampling breaks.
        """
        request = state.request
        encoded = self._tokenizer.encode(f" {request.prompt}".rstrip(), add_special_tokens=False).ids
        previous_tokens = [token for token in encoded if token < self._vocabulary.eot][-MAX_PROMPT_TOKENS:]
        with_timestamps = needs_timestamps or bool(request.timestamp_granularities)
        for temperature in dict.fromkeys(max(request.temperature, minimum) for minimum in _TEMPERATURES):
            prompt = self._vocabulary.build_prompt(previous_tokens, language, request.task, with_timestamps)
            hypothesis = yield from self._decoder.decode(
                Hypothesis(state.slot, prompt, with_timestamps, SamplingParams(temperature, seed=0))
            )
            if hypothesis.finished or (
                with_timestamps
                and compression_ratio(self._detokenize(hypothesis.tokens)) < COMPRESSION_RATIO_THRESHOLD
            ):
                break
            with_timestamps = True  # Timestamps let the next window take over what does not fit.
        return hypothesis

    def _align_words(
        self, state: _RequestState, language: str, window: Samples, segments: list[Segment]
    ) -> None:
        task = state.request.task
        text_language = language if task == "transcribe" else "en"
        words = [
            (segment, word)
            for segment in segments
            for word in split_words(self._tokenizer, segment.tokens, text_language)
        ]
        spellings = self._aligner.spell_to_fit([word for _, word in words])
        spans = self._aligner.align(state.slot, language, task, window, spellings)
        for (segment, word), span in zip(words, spans, strict=True):
            if bare := strip_punctuation(word):
                segment.words.append((bare, *span))

    def _detokenize(self, tokens: list[int]) -> str:
        return str(self._tokenizer.decode([token for token in tokens if token < self._vocabulary.eot]))


def _whisper_language(language: str | None) -> str | None:
    """Return Whisper's code for a language. It is the ISO code, except for Javanese."""
    code = language_code(language)
    return "jw" if code == "jv" else code


def load(spec: ModelSpec) -> WhisperAdapter:
    silence_logging(transformers)
    max_batch = Options.model_validate(spec.options).max_batch
    placement, folder = choose_placement(spec, gpu_dtype=torch.float16), fetch(spec)
    model = load_network(transformers.WhisperForConditionalGeneration, folder, placement)
    processor = transformers.WhisperProcessor.from_pretrained(folder, trust_remote_code=False)
    # With a spare slot, a short recording need not wait for the end of a long one's window.
    decoder = WindowDecoder(model, processor.feature_extractor, placement, max_batch + 1)
    decoder.encode(0, np.zeros(SAMPLE_RATE, np.float32))  # This warms the model up.
    return WhisperAdapter(decoder, processor.tokenizer, max_batch)
