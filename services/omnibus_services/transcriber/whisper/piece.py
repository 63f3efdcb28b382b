"""Transcribes one piece of a recording. It takes more windows if the text or the language ends early."""

from collections import Counter
from collections.abc import Generator, Sequence
from functools import partial
from typing import Any

from omnibus.protocol.frames import Text
from omnibus.transcripts import TranscriptionRequest
from omnibus_services.engine.loading.onnx_session import RunOptions
from omnibus_services.engine.sampling import SamplingParams
from omnibus_services.runtime.jobs import Call, Job, Until
from omnibus_services.transcriber.whisper.decoding import Hypothesis, WindowDecoder
from omnibus_services.transcriber.whisper.language_id import (
    Languages,
    candidate_languages,
    find_other_language,
    has_likely_language,
    is_clear,
    likeliest,
)
from omnibus_services.transcriber.whisper.segments import (
    Segment,
    Word,
    compression_ratio,
    segment_fields,
    split_at_pauses,
    split_segments,
)
from omnibus_services.transcriber.whisper.words import WordAligner, split_words, strip_punctuation
from omnibus_services.transcriber.window import FRAME_RATE, MIN_UTTERANCE_SECONDS, Window

# These are OpenAI's thresholds for a window without speech, and for text that repeats itself.
NO_SPEECH_THRESHOLD = 0.6
LOGPROB_THRESHOLD = -1.0
COMPRESSION_RATIO_THRESHOLD = 2.4
_TEMPERATURES = (0.0, 0.2, 0.4, 0.6, 0.8)
# A longer window is always decoded with timestamps, since only they show that the model stopped early.
_MAX_FRAMES_WITHOUT_TIMESTAMPS = 10 * FRAME_RATE
# A window may have a token for each frame, and these. A script with several tokens to a letter comes near it.
_SPARE_TOKENS = 16
_MIN_ADVANCE_FRAMES = FRAME_RATE // 2
_CURRENT_LANGUAGE_BONUS = 0.1  # Another language's text must beat the current one's mean logprob by this.


class Piece:
    """`language` is None if it is to be detected. The `earlier` pieces may still be running."""

    def __init__(
        self,
        decoder: WindowDecoder,
        aligner: WordAligner,
        tokenizer: Any,
        request: TranscriptionRequest,
        prompt: list[int],
        language: str | None,
        earlier: Sequence["Piece"],
    ) -> None:
        self._decoder, self._aligner, self._tokenizer = decoder, aligner, tokenizer
        self._vocabulary, self._request, self._prompt_tokens = decoder.vocabulary, request, prompt
        self._detects_language = language is None and bool(self._vocabulary.languages)
        self._language = language  # When it is detected, this is the language of the latest speech.
        self._earlier = earlier
        self._ended_at_switch = False  # The latest window ended where the language seemed to change.
        self._slot, self._is_done = 0, False
        self.frames_by_language, self.num_tokens = Counter[str](), 0

    def run(self, audio: Window) -> Job:
        with self._decoder.engine.claim_slot() as self._slot:
            while audio:
                consumed = len(window := audio.isolate_doubtful())
                if window.speech.any():
                    consumed = yield from self._transcribe_window(window)
                audio = audio[consumed:]
        self._is_done = True

    def _inherit_language(self) -> Generator[Until, Any, None]:
        """Wait for all earlier pieces, so that the text does not depend on how many ran at once.

        They took their slots before this one did, so they can finish.
        """
        yield Until(lambda: all(piece._is_done for piece in self._earlier))
        self._language = next((piece._language for piece in self._earlier[::-1] if piece._language), None)

    def _transcribe_window(self, window: Window) -> Generator[Call | Until | Text, Any, int]:
        """Yield a window's segments, and return how many of its frames they cover."""
        length, follows_switch = len(window), self._ended_at_switch
        window, languages, no_speech_prob = yield from self._encode_first_language(window)
        self._ended_at_switch = len(window) < length
        if not window.has_clear_speech and _doubts_speech(languages, no_speech_prob):
            return len(window)
        at_switch = follows_switch or self._ended_at_switch
        candidates = [self._language or likeliest(languages)]
        if self._detects_language:
            needs_no_context = is_clear(languages) and window.speech_seconds >= MIN_UTTERANCE_SECONDS
            if self._earlier and not (self._language or needs_no_context):
                yield from self._inherit_language()
            candidates = candidate_languages(self._language, languages, window.speech_seconds, at_switch)
        language, hypothesis = yield from self._decode_best(candidates, window)
        self.num_tokens += len(hypothesis.tokens)
        if no_speech_prob > NO_SPEECH_THRESHOLD and hypothesis.mean_logprob < LOGPROB_THRESHOLD:
            return len(window)
        segments, frames = split_segments(hypothesis, self._vocabulary.timestamp_begin, window)
        # After a loop, a window that starts only a little later would most likely loop again.
        frames = max(frames, len(window) // 2 if self._is_loop(hypothesis) else _MIN_ADVANCE_FRAMES)
        window = window[:frames]
        if segments := [segment for segment in segments if self._detokenize(segment.tokens).strip()]:
            self._language = language
            self.frames_by_language[language] += int(window.speech.sum())
            spans_pause = hypothesis.with_timestamps and any(window.has_cut(s.start, s.end) for s in segments)
            if self._decoder.alignment_heads and (self._wants_words or spans_pause):
                yield Call(partial(self._align_words, language, window), segments)
        for segment in split_at_pauses(segments, window):
            yield self._make_frame(segment, hypothesis, window, no_speech_prob)
        return len(window)

    def _encode_first_language(self, window: Window) -> Generator[Call, Any, tuple[Window, Languages, float]]:
        """Encode a window up to its first change of language, since the model writes all of it in one."""
        decoder, options = self._decoder, RunOptions()
        call, encode = partial(Call, abort=options.abort), partial(decoder.encode, options=options)
        languages, no_speech_prob = yield call(partial(encode, self._slot), window.frames.ravel())
        spans = window.split_utterances(0, len(window)) if self._detects_language else []
        if len(spans) < 2 or not has_likely_language(languages):
            return window, languages, no_speech_prob
        utterances: list[Languages] = yield call(
            partial(decoder.detect_languages, window.frames.ravel(), options=options), spans
        )
        seconds = [window[start:end].speech_seconds for start, end in spans]
        while run := find_other_language(languages, utterances, seconds):
            first, stop = run
            if is_clear(languages) and not any(map(is_clear, utterances[first:stop])):
                # A short encoding can mislead, and a needless cut would cost the text its context.
                samples = window[spans[first][0] : spans[stop - 1][1]].frames.ravel()
                alone, _ = yield call(partial(encode, decoder.scratch_slot), samples)
                if likeliest(alone) == likeliest(languages):
                    utterances[first:stop] = [languages] * (stop - first)
                    continue
            switch = first or stop
            window, utterances = window[: spans[switch][0]], utterances[:switch]
            languages, no_speech_prob = yield call(partial(encode, self._slot), window.frames.ravel())
        return window, languages, no_speech_prob

    def _decode_best(
        self, languages: list[str], window: Window
    ) -> Generator[Call | Until, Any, tuple[str, Hypothesis]]:
        """Decode a window in each language, and keep the text of which the model is surest."""
        attempts, scores = {}, {}
        for language in languages:
            attempts[language] = hypothesis = yield from self._decode_with_fallback(language, window)
            bonus = _CURRENT_LANGUAGE_BONUS * (language == self._language)
            scores[language] = (not self._is_loop(hypothesis), hypothesis.mean_logprob + bonus)
        best = max(scores, key=scores.__getitem__)
        return best, attempts[best]

    def _decode_with_fallback(
        self, language: str, window: Window
    ) -> Generator[Call | Until, Any, Hypothesis]:
        """Decode a window with temperature fallback.

        A hypothesis that reaches its limit has nearly always fallen into a loop, which sampling breaks.
        """
        request = self._request
        is_long = window.positions[-1] - window.positions[0] >= _MAX_FRAMES_WITHOUT_TIMESTAMPS
        with_timestamps = bool(is_long or request.timestamp_granularities)
        max_tokens = _SPARE_TOKENS + len(window)
        for temperature in dict.fromkeys(max(request.temperature, minimum) for minimum in _TEMPERATURES):
            prompt = self._vocabulary.build_prompt(
                self._prompt_tokens, language, request.task, with_timestamps
            )
            hypothesis = Hypothesis(self._slot, prompt, with_timestamps, SamplingParams(temperature, seed=0))
            yield from self._decoder.decode(hypothesis, max_tokens)
            if hypothesis.finished or (with_timestamps and not self._is_loop(hypothesis)):
                break
            with_timestamps = True  # Timestamps let the next window take over what does not fit.
        return hypothesis

    def _is_loop(self, hypothesis: Hypothesis) -> bool:
        if hypothesis.finished:
            return False
        return compression_ratio(self._detokenize(hypothesis.tokens)) >= COMPRESSION_RATIO_THRESHOLD

    @property
    def _wants_words(self) -> bool:
        return "word" in self._request.timestamp_granularities

    def _align_words(self, language: str, window: Window, segments: list[Segment]) -> None:
        task = self._request.task
        text_language = language if task == "transcribe" else "en"
        words = [
            (segment, tokens, self._detokenize(tokens))
            for segment in segments
            for tokens in split_words(self._tokenizer, segment.tokens, text_language)
        ]
        spellings = self._aligner.spell_to_fit([text for _, _, text in words])
        spans = self._aligner.align(self._slot, language, task, window, spellings)
        for (segment, tokens, text), span in zip(words, spans, strict=True):
            segment.words.append(Word(strip_punctuation(text), tokens, *window.main_part(*span)))

    def _make_frame(
        self, segment: Segment, hypothesis: Hypothesis, window: Window, no_speech_prob: float
    ) -> Text:
        text = self._detokenize(segment.tokens)
        fields = {
            **segment_fields(segment, text, hypothesis, window),
            "no_speech_prob": no_speech_prob,
            "language": self._language,
        }
        words = [{"word": w.text, **window.time_span(w.start, w.end)} for w in segment.words if w.text]
        return Text(
            text=text,
            segments=[fields],
            words=words if self._wants_words else None,
        )

    def _detokenize(self, tokens: list[int]) -> str:
        return str(self._tokenizer.decode([token for token in tokens if token < self._vocabulary.eot]))


def _doubts_speech(languages: Languages, no_speech_prob: float) -> bool:
    """In music the model's no-speech probability is often only middling, but no language stands out."""
    return no_speech_prob > (NO_SPEECH_THRESHOLD if max(languages.values()) > 0.8 else 0.2)
