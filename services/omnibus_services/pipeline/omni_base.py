"""Defines what the services of an omni model share."""

from typing import Any, Protocol

from omnibus import Client, ImageRequest, SpeechRequest
from omnibus.errors import unsupported_field
from omnibus_services.pipeline.fan_out import FanOut

AUDIO_FORMAT_FIELDS = {"speed", "sample_rate", "dtype"}


class OmniModel(Protocol):
    """Describes an omni family to its pipeline."""

    name: str
    languages: tuple[str, ...]

    def read_aloud_fields(self, text: str, instructions: str | None) -> dict[str, Any]:
        """Return the `messages` and `max_tokens` that make the thinker read a text aloud."""


class OmniService:
    max_jobs = 64  # This service only relays frames, and the stages have their own queues.

    def __init__(self, model: OmniModel, client: Client) -> None:
        self.capabilities: dict[str, Any] = {}
        self._model = model
        self._fan_out = FanOut(model.name, client)


def refuse_fields(request: SpeechRequest | ImageRequest, *names: str) -> None:
    for name in names:
        if getattr(request, name):
            raise unsupported_field(name, "This model has no use for it. Leave it out.")
