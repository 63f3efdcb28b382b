"""What a TTS family provides: all that is particular to it, and nothing else."""

import os
from abc import ABC, abstractmethod
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from omnibus.errors import listed, quoted, unsupported_field
from omnibus.requests import SpeechRequest
from omnibus.voices import folded
from omnibus_services.runtime.jobs import Job, Listener
from omnibus_services.tts.languages import language_code
from omnibus_services.tts.script import Script


@dataclass(frozen=True)
class TTSCapabilities:
    """Resolved once at load, and published on the worker's card."""

    supported_speakers: tuple[str, ...]  # the first is the default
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


class TTSAdapter(ABC):
    """An adapter warms its model up as it is built; the worker is ready only after that."""

    capabilities: TTSCapabilities
    threads: int = 1
    max_jobs: int = 8

    def own_voice(self, name: str) -> str | None:
        """The model's spelling of a name, if that is one of its own voices."""
        wanted = folded(name)
        return next(
            (speaker for speaker in self.capabilities.own_speakers if folded(speaker) == wanted), None
        )

    def check(self, request: SpeechRequest, voice: Voice) -> None:
        """Refuse what the model cannot do. This runs on the event loop, before the request queues."""
        if request.word_timestamps:
            raise unsupported_field("word_timestamps", "This model does not time words. Leave the field out.")
        if request.task_type == "VoiceDesign" and not self.capabilities.instructions:
            raise unsupported_field(
                "task_type", "This model takes no instructions, so it cannot design a voice."
            )
        languages = self.capabilities.supported_languages
        if language_code(request.language) not in (None, *languages):
            raise unsupported_field(
                "language", f"This model speaks {listed(languages)}, not {quoted(request.language or '')}."
            )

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
