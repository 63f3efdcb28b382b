"""Defines the protocol that a text-to-audio family implements."""

from dataclasses import dataclass
from typing import Protocol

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
