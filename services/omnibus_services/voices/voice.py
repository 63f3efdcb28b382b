"""Defines a voice, and the interfaces of a model that has voices or clones them."""

from abc import ABC, abstractmethod
from collections.abc import Generator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from omnibus.encoders import Samples
from omnibus.protocol.requests.speech import SpeechRequest
from omnibus.protocol.requests.voices import fold_name
from omnibus_services.runtime.jobs import Call

# This bounds the values of embeddings and profiles. An overflow in the model would corrupt the KV cache for
# other requests.
MAX_ABS_VALUE = 10_000


@dataclass(frozen=True)
class TTSCapabilities:
    """Capabilities are resolved once at load, and published on the worker's card."""

    # The first is the default. A model that only clones has none.
    supported_speakers: tuple[str, ...]
    supported_languages: tuple[str, ...]  # ISO 639-1
    codec_frame_rate: float  # This is in output tokens per second.
    precomputed_speakers: tuple[str, ...] = ()
    reference_audio: bool = False
    embedding_length: int | None = None
    instructions: bool = False
    extra_fields: tuple[str, ...] = ()  # It takes these of the protocol's `EXTRA_FIELDS`.
    times_words: bool = False  # If true, `speak` yields `timed_words` for `word_timestamps`.
    # A speaker that is not listed here speaks all of `supported_languages`.
    speaker_languages: dict[str, str] = field(default_factory=dict)

    @property
    def own_speakers(self) -> tuple[str, ...]:
        return (*self.supported_speakers, *self.precomputed_speakers)


@dataclass(frozen=True)
class Voice:
    """A voice is a built-in name, a speaker embedding, or reference audio (`sample`)."""

    name: str | None = None
    embedding: NDArray[np.float32] | None = None
    sample: bytes | None = None
    ref_text: str | None = None
    features: Any = None  # The `ReferenceEncoder`'s output is put here before `speak` is called.
    key: bytes | None = None  # This is a digest of the samples, the model and the mode.
    field: str = "ref_audio"  # An error about the sample names this field of the request.
    second: "Voice | None" = None  # This is the request's second recording, which is encoded like the first.


class ReferenceEncoder(ABC):
    """Encodes a family's reference audio. `ReferenceCache` calls it for one sample at a time."""

    model: str
    sample_rate: int  # Reference audio is resampled to this rate.

    def mode(self, request: SpeechRequest, voice: Voice) -> str:
        """Return a key for everything that the features depend on, apart from the sample."""
        return ""

    def preprocess(self, samples: Samples) -> Any:
        """Do slow work that needs no device, on a separate thread. `encode` gets the result."""
        return samples

    @abstractmethod
    def encode(self, inputs: Any, mode: str, /) -> Generator[Call, Any, Any]:
        """Return the features. Use this with `yield from` in a job."""


class HasVoices:
    """This is the base of a model that speaks in built-in voices, or in the caller's."""

    capabilities: TTSCapabilities
    cloner: ReferenceEncoder | None = None
    # This ends the error when the model cannot clone.
    cloning_advice: str = "Name one of its own voices."
    speaker_advice: str = ""  # This ends the error for an unknown voice.

    def own_voice(self, name: str) -> str | None:
        """Return the model's spelling of `name` if it is a built-in voice, and otherwise None."""
        wanted = fold_name(name)
        return next(
            (speaker for speaker in self.capabilities.own_speakers if fold_name(speaker) == wanted), None
        )
