"""A voice, and what a model that speaks in voices provides."""

from abc import ABC, abstractmethod
from collections.abc import Generator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from omnibus.encoders import Samples
from omnibus.protocol.requests.speech import SpeechRequest
from omnibus.protocol.requests.voices import fold_name
from omnibus_services.runtime.jobs import Call

# Of an embedding or a profile. One that overflowed in the model would spoil the cache for other requests.
LARGEST_VALUE = 10_000


@dataclass(frozen=True)
class TTSCapabilities:
    """Resolved once at load, and published on the worker's card."""

    supported_speakers: tuple[str, ...]  # the first is the default; none, if the model only clones
    supported_languages: tuple[str, ...]  # ISO 639-1
    codec_frame_rate: float  # output tokens a second
    precomputed_speakers: tuple[str, ...] = ()
    reference_audio: bool = False
    embedding_length: int | None = None
    instructions: bool = False

    @property
    def own_speakers(self) -> tuple[str, ...]:
        return (*self.supported_speakers, *self.precomputed_speakers)


@dataclass(frozen=True)
class Voice:
    """Who is to speak: one of the model's own voices by name, or else an embedding, or else a sample."""

    name: str | None = None
    embedding: NDArray[np.float32] | None = None
    sample: bytes | None = None
    ref_text: str | None = None
    features: Any = (
        None  # what the family's `ReferenceEncoder` made of the sample, by the time that it speaks
    )
    key: bytes | None = None  # stands for the sample, the model and the mode


class ReferenceEncoder(ABC):
    """A family's part in `Conditioning`, which encodes one sample at a time."""

    model: str
    sample_rate: int  # at which it hears

    def mode(self, request: SpeechRequest, voice: Voice) -> str:
        """All that the features depend on, besides the sample."""
        return ""

    def preprocess(self, samples: Samples) -> Any:
        """Slow work that needs no device, on a thread of its own. `encode` gets the result."""
        return samples

    @abstractmethod
    def encode(self, heard: Any, mode: str, /) -> Generator[Call, Any, Any]:
        """For `yield from` in a job: the features."""


class HasVoices:
    """A model that speaks in its own voices, or in the caller's."""

    capabilities: TTSCapabilities
    cloner: ReferenceEncoder | None = None
    cloning_advice: str = "Name one of its own voices."  # for a caller, if it cannot clone
    speaker_advice: str = ""  # for one who names a voice that it lacks

    def own_voice(self, name: str) -> str | None:
        """The model's spelling of a name, if that is one of its own voices."""
        wanted = fold_name(name)
        return next(
            (speaker for speaker in self.capabilities.own_speakers if fold_name(speaker) == wanted), None
        )
