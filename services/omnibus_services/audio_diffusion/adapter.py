"""Defines the protocols that a text-to-audio family can implement."""

from dataclasses import dataclass
from typing import Any, Protocol

from omnibus.protocol.requests.sound import SoundRequest
from omnibus_services.runtime.jobs import Job


@dataclass(frozen=True)
class SoundCapabilities:
    """These are resolved once at load, and published on the worker's card."""

    sample_rate: int
    channels: int
    max_seconds: float  # This limits the sum of `audio_start` and `audio_length`.


class SoundAdapter(Protocol):
    capabilities: SoundCapabilities
    max_jobs: int

    def check(self, request: SoundRequest) -> None:
        """Refuse what the model cannot do. This runs off the event loop, before the request queues."""

    def generate(self, request: SoundRequest, seconds: float) -> Job:
        """Yield `Progress`, then `seconds` of float32 `Audio` at the model's own rate, then an `End`."""


class SpeechSoundAdapter(Protocol):
    """A TTS adapter whose `input` describes a sound adds these, to serve both stages from one worker."""

    sound_rate: int
    max_sound_seconds: float

    def speech_fields(self, request: SoundRequest, seconds: float) -> dict[str, Any]:
        """Return the speech request for the first `seconds` of this sound, or refuse it."""
