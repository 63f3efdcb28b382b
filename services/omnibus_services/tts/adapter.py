"""What a TTS family provides: all that is particular to it, and nothing else."""

import os
from abc import ABC, abstractmethod
from collections.abc import Generator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from omnibus.encoders import Samples
from omnibus.errors import listed, quoted, unsupported_field
from omnibus.protocol.requests.speech import SpeechRequest
from omnibus.protocol.requests.voices import folded
from omnibus_services.runtime.jobs import Call, Job, Listener
from omnibus_services.runtime.scheduler import HEADROOM_SECONDS
from omnibus_services.runtime.service import NextInput
from omnibus_services.tts.languages import language_code
from omnibus_services.tts.script import NO_TAGS, Script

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
    features: Any = None  # what the family's `Cloner` made of the sample, by the time that it speaks
    key: bytes | None = None  # stands for the sample, the model and the mode


class Cloner(ABC):
    """A family's part in `Conditioning`, which encodes one sample at a time."""

    model: str
    sample_rate: int  # at which it hears

    def mode(self, request: SpeechRequest, voice: Voice) -> str:
        """All that the features depend on, besides the sample."""
        return ""

    def heard(self, samples: Samples) -> Any:
        """Slow work that needs no device, on a thread of its own. `encode` gets the result."""
        return samples

    @abstractmethod
    def encode(self, heard: Any, mode: str, /) -> Generator[Call, Any, Any]:
        """For `yield from` in a job: the features."""


class Voiced:
    """A model that speaks in its own voices, or in the caller's."""

    capabilities: TTSCapabilities
    cloner: Cloner | None = None
    cloning_advice: str = "Name one of its own voices."  # for a caller, if it cannot clone
    speaker_advice: str = ""  # for one who names a voice that it lacks

    def own_voice(self, name: str) -> str | None:
        """The model's spelling of a name, if that is one of its own voices."""
        wanted = folded(name)
        return next(
            (speaker for speaker in self.capabilities.own_speakers if folded(speaker) == wanted), None
        )


class TTSAdapter(Voiced, ABC):
    """An adapter warms its model up as it is built; the worker is ready only after that."""

    threads: int = 1
    max_jobs: int = 8
    headroom: float = HEADROOM_SECONDS
    tags: str = NO_TAGS  # a pattern, with no groups, for what in a text steers the model

    def check_task(self, request: SpeechRequest) -> None:
        """This comes first, since a request for another task has the wrong kind of voice too."""
        if request.task_type == "VoiceDesign" and not self.capabilities.instructions:
            raise unsupported_field(
                "task_type", "This model takes no instructions, so it cannot design a voice."
            )

    def check(self, request: SpeechRequest, voice: Voice) -> None:
        """Refuse what the model cannot do. This runs on the event loop, before the request queues."""
        if request.word_timestamps:
            raise unsupported_field("word_timestamps", "This model does not time words. Leave the field out.")
        languages = self.capabilities.supported_languages
        if language_code(request.language) not in (None, *languages):
            raise unsupported_field(
                "language", f"This model speaks {listed(languages)}, not {quoted(request.language or '')}."
            )

    def script(
        self, request: SpeechRequest, voice: Voice, text: str, next_input: NextInput | None = None
    ) -> Script:
        language = self.language(request, voice) if request.normalize else None
        return Script(text, next_input, language, self.tags)

    @abstractmethod
    def language(self, request: SpeechRequest, voice: Voice) -> str:
        """The code of the language in which numbers and abbreviations are to be read."""

    @abstractmethod
    def sample_rate(self, voice: Voice) -> int:
        """The model's own rate."""

    @abstractmethod
    def speak(self, request: SpeechRequest, voice: Voice, script: Script, listener: Listener) -> Job:
        """Yield mono float32 `Audio` at the model's own rate and pace, then an `End`."""


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
