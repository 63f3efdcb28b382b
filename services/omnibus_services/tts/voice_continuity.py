"""Keeps an unconditioned voice the same throughout a text, by cloning it from the text's opening segments.

A model with no speaker and no reference audio samples a new voice for each segment. When a text spans several
requests, the later ones carry its `opening` and its seed, from which any worker can recover the voice.
"""

from collections.abc import Generator
from dataclasses import replace
from typing import Any, Protocol

import torch
from cachetools import LRUCache

from omnibus.errors import OmnibusError
from omnibus.protocol.requests.speech import SpeechRequest
from omnibus_services.engine.codec.streaming import CodecFrame, CodecState
from omnibus_services.engine.loading.device import make_generator
from omnibus_services.engine.runner.speech_engine import SpeechEngine, SpeechOutput, Utterance
from omnibus_services.runtime.jobs import Call, Listener
from omnibus_services.text.stream import SEGMENT_BYTES, join_sentences
from omnibus_services.tts.script import Script
from omnibus_services.voices.voice import Voice

_REFERENCE_SECONDS = 5  # This much audio is enough to clone a voice from.
_CACHED_SEGMENTS = 128


class OpeningCache(LRUCache[tuple[str, ...], SpeechOutput]):
    """Holds the output of recent opening segments, so that a later request need not regenerate them."""

    def __init__(self) -> None:
        super().__init__(_CACHED_SEGMENTS)


class _Adapter(Protocol):
    engine: SpeechEngine
    resumes_codec: bool

    def is_unconditioned(self, voice: Voice) -> bool: ...

    def script(self, request: SpeechRequest, voice: Voice, text: str) -> Script: ...

    def prepare_utterance(
        self, request: SpeechRequest, voice: Voice, text: str, generator: torch.Generator
    ) -> Utterance: ...

    def features_of(self, frames: list[CodecFrame], codec_state: CodecState) -> Generator[Call, Any, Any]: ...


class OpeningSegments:
    """Collects one request's first segments as reference audio. Any other kind of voice needs none."""

    def __init__(self, adapter: _Adapter, cache: OpeningCache, request: SpeechRequest, voice: Voice) -> None:
        self._adapter = adapter
        self._cache = cache
        self._request = request
        self._voice = voice
        seconds = _REFERENCE_SECONDS if adapter.is_unconditioned(voice) else 0
        self._min_frames = adapter.engine.frame_rate * seconds
        self._text = ""
        self._frames: list[CodecFrame] = []
        self._codec_state: CodecState | None = None  # This is set while `_voice` lacks the latest frames.

    @property
    def needs_more(self) -> bool:
        return len(self._frames) < self._min_frames

    def replay(self, listener: Listener) -> Generator[Any, Any, None]:
        """Add what earlier requests spoke. Segments that are not cached are regenerated silently."""
        if self.needs_more and self._request.opening:
            for earlier_input in self._request.opening:
                yield from self._replay_input(earlier_input, listener)
            listener.underrun_at = None  # None of that audio was sent, so playback has not started.

    def update_voice(self) -> Generator[Call, Any, Voice]:
        """Return the voice for the next segment, cloned from the segments collected so far."""
        if self._codec_state:
            features = yield from self._adapter.features_of(self._frames, self._codec_state)
            self._voice = replace(self._voice, features=features, ref_text=self._text)
            self._codec_state = None
        return self._voice

    def record(self, text: str, output: SpeechOutput) -> None:
        """Collect a segment that this request has just spoken, if the reference is still too short."""
        if self.needs_more:
            if self._request.seed is not None:
                self._cache[self._cache_key(text)] = output
            self._append(text, output)

    def _replay_input(self, earlier_input: str, listener: Listener) -> Generator[Any, Any, None]:
        adapter, request = self._adapter, self._request
        script, generator = adapter.script(request, self._voice, earlier_input), make_generator(request.seed)
        while self.needs_more and (text := (yield from script.next_segment(SEGMENT_BYTES))):
            if (output := self._cache.get(key := self._cache_key(text))) is None:
                voice = yield from self.update_voice()
                try:
                    utterance = adapter.prepare_utterance(request, voice, text, generator)
                except OmnibusError:  # The earlier request was refused at this segment too.
                    break
                utterance = replace(utterance, limit=request.max_new_tokens or utterance.limit)
                output = yield from adapter.engine.speak(utterance, listener, 1, adapter.resumes_codec, False)
                self._cache[key] = output
            self._append(text, output)

    def _cache_key(self, text: str) -> tuple[str, ...]:
        """Return everything that decides how `text` sounds as the next segment."""
        return self._text, text, repr(self._request.model_dump(exclude={"input", "opening"}))

    def _append(self, text: str, output: SpeechOutput) -> None:
        if not output.truncated:  # The audio of a truncated segment does not match its text.
            self._text, self._codec_state = join_sentences(self._text, text), output.codec_state
            self._frames = self._frames + output.frames
