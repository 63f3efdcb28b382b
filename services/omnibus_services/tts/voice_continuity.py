"""Keeps an unconditioned voice the same throughout a text, by cloning it from the text's opening segments.

A model with no speaker and no reference audio samples a new voice for each segment. When a text spans several
requests, the later ones carry the text and the frames of its `opening`. All else is derived from those, so
every worker continues from the same speech, whatever its dtype.
"""

import hashlib
from collections.abc import Generator, Hashable, Sequence
from dataclasses import replace
from typing import Any, Protocol

import numpy as np
from cachetools import LRUCache
from numpy.typing import NDArray

from omnibus.errors import OmnibusError, invalid_field, quote_text
from omnibus.protocol.requests.speech import (
    MAX_OPENING_SECONDS,
    MAX_SPOKEN_CHARACTERS,
    SpeechRequest,
    SpokenText,
)
from omnibus_services.engine.codec.decoder import CodecFrame
from omnibus_services.engine.runner.speech_engine import SpeechEngine, SpeechOutput, Utterance
from omnibus_services.runtime.jobs import Call, Listener
from omnibus_services.text.stream import SEGMENT_BYTES
from omnibus_services.text.words import join_sentences
from omnibus_services.tts.frame_format import FrameFormat
from omnibus_services.tts.sampling_params import segment_seeds
from omnibus_services.tts.script import Script
from omnibus_services.voices.voice import Voice

_REFERENCE_SECONDS = 5  # This much audio is enough to clone a voice from.
_CACHE_ENTRIES = 128
_ADVICE = "Send the `opening` of an earlier request's result unchanged."


class OpeningCache(LRUCache[Hashable, Any]):
    """Holds the output of recent opening segments, and the features that were derived from their frames."""

    def __init__(self) -> None:
        super().__init__(_CACHE_ENTRIES)


class _Adapter(Protocol):
    engine: SpeechEngine
    served_name: str
    frame_format: FrameFormat

    def is_unconditioned(self, voice: Voice) -> bool: ...

    def script(self, request: SpeechRequest, voice: Voice, text: str) -> Script: ...

    def prepare_utterance(
        self, request: SpeechRequest, voice: Voice, text: str, seed: int | None
    ) -> Utterance: ...

    def features_of(self, frames: NDArray[np.float32]) -> Generator[Call, Any, Any]: ...


def check_opening(adapter: _Adapter, request: SpeechRequest) -> None:
    """Refuse frames that the model cannot have made. A bad code would be an index error on the device."""
    for spoken in request.spoken_opening:
        if spoken.model != adapter.served_name:
            names = f"{quote_text(spoken.model)}, not {quote_text(adapter.served_name)}"
            raise invalid_field("opening", f"Its frames are from {names}. Start without it.")
        if fault := adapter.frame_format.find_fault(spoken.frames, _max_frames(adapter)):
            raise invalid_field("opening", f"Its frames {fault}. {_ADVICE}")
    if sum(len(spoken.frames) for spoken in request.spoken_opening) > _max_frames(adapter):
        raise invalid_field("opening", f"It may last {MAX_OPENING_SECONDS} s in all. {_ADVICE}")


def _max_frames(adapter: _Adapter) -> int:
    return int(MAX_OPENING_SECONDS * adapter.engine.frame_rate)


class OpeningSegments:
    """Collects a text's first segments as reference audio. Any other kind of voice needs none."""

    def __init__(self, adapter: _Adapter, cache: OpeningCache, request: SpeechRequest, voice: Voice) -> None:
        self._adapter = adapter
        self._cache = cache
        self._request = request
        self._voice = voice
        seconds = _REFERENCE_SECONDS if adapter.is_unconditioned(voice) else 0
        self._min_frames = adapter.engine.frame_rate * seconds
        self._text = ""
        self._frames: list[CodecFrame] = []
        self._is_voice_current = True

    @property
    def needs_more(self) -> bool:
        return len(self._frames) < self._min_frames

    def restore(self, listener: Listener) -> Generator[Any, Any, None]:
        """Add what earlier requests spoke. A text that comes without its frames is spoken again silently."""
        underrun_at = listener.underrun_at
        for earlier in self._request.opening:
            if isinstance(earlier, str):
                yield from self._replay_input(earlier, listener)
            elif self.needs_more:
                self._append(earlier.text, list(earlier.frames))
        listener.underrun_at = underrun_at  # None of that audio was sent.

    def update_voice(self) -> Generator[Call, Any, Voice]:
        """Return the voice for the next segment, cloned from the segments collected so far."""
        if not self._is_voice_current:
            if (features := self._cache.get(digest := self._digest())) is None:
                features = self._cache[digest] = yield from self._adapter.features_of(np.array(self._frames))
            self._voice = replace(self._voice, features=features, ref_text=self._text)
            self._is_voice_current = True
        return self._voice

    def record(self, text: str, output: SpeechOutput) -> None:
        """Collect a segment that the model has spoken, if the reference is still too short."""
        if self.needs_more:
            if self._request.seed is not None:
                self._cache[self._cache_key(text)] = output
            if not output.truncated:  # The audio of a truncated segment does not match its text.
                self._append(text, output.frames)

    def result(self) -> dict[str, Any] | None:
        """Return what the caller needs for its next request, unless it has sent enough frames already."""
        if sum(len(spoken.frames) for spoken in self._request.spoken_opening) >= self._min_frames:
            return None
        opening = []
        if self._frames:
            name, frames = self._adapter.served_name, np.array(self._frames)
            opening = [SpokenText(text=self._text, frames=frames, model=name).model_dump()]
        return {"opening": opening, "opening_complete": not self.needs_more}

    def _replay_input(self, earlier_input: str, listener: Listener) -> Generator[Any, Any, None]:
        adapter, request = self._adapter, self._request
        script, seeds = adapter.script(request, self._voice, earlier_input), segment_seeds(request)
        while self.needs_more and (text := (yield from script.next_segment(SEGMENT_BYTES))):
            seed = next(seeds)
            if (output := self._cache.get(self._cache_key(text))) is None:
                voice = yield from self.update_voice()
                try:
                    utterance = adapter.prepare_utterance(request, voice, text, seed)
                except OmnibusError:  # The earlier request was refused at this segment too.
                    break
                utterance = replace(utterance, limit=request.max_new_tokens or utterance.limit)
                output = yield from adapter.engine.speak(utterance, listener, emit_audio=False)
            self.record(text, output)

    def _digest(self) -> bytes:
        return hashlib.sha256(np.array(self._frames).tobytes()).digest()

    def _cache_key(self, text: str) -> Hashable:
        """Return everything that decides how `text` sounds as the next segment."""
        return self._digest(), self._text, text, repr(self._request.model_dump(exclude={"input", "opening"}))

    def _append(self, text: str, frames: Sequence[CodecFrame]) -> None:
        """Add a segment, unless the next request would then be refused for the size of its `opening`."""
        text, frames = join_sentences(self._text, text), [*self._frames, *frames]
        if (
            len(self._frames) < len(frames) <= _max_frames(self._adapter)
            and len(text) <= MAX_SPOKEN_CHARACTERS
        ):
            self._text, self._frames, self._is_voice_current = text, frames, False
