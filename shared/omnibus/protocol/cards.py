"""A worker's card tells NATS's service discovery what the worker serves."""

import json
import math
from collections.abc import Iterable
from typing import Any, Literal, Self

from pydantic import BaseModel

from omnibus.protocol.requests.voices import blend_parts, fold_name

MANAGER_STAGE = "models"
SERVICE_STAGES = ("voices", "turns", MANAGER_STAGE)  # These stages serve no model that a caller could name.
LISTING_SECONDS = 0.25  # Discovery takes this long where a busy worker must not be overlooked.


class Load(BaseModel):
    """How many requests a worker is running and queueing, its limits on each, and how many are paused."""

    running: int
    queued: int
    max_jobs: int
    max_queue: int
    paused: int = 0


class Record(BaseModel):
    """A worker's request statistics since it started."""

    requests: int = 0
    failures: int = 0  # Errors that the caller caused are not counted.
    first_audio: float | None = None  # This is the median over the latest requests, in seconds.


class Usage(BaseModel):
    """Where a worker runs, the bytes that it holds there, and the seconds since its last request ended."""

    device: str = "cpu"
    memory: int = 0
    gpu_memory: int = 0
    idle: float = 0.0


class StackInfo(BaseModel):
    """What a worker knows of its stack, so that a caller can find the default models without a gateway."""

    models: list[str] = []  # These are the stack's models and pipelines, in its order.
    defaults: dict[str, str] = {}  # The keys are the names of kinds.

    def place_of(self, model: str) -> tuple[float, str]:
        """Return a key that sorts the stack's models in its order, and any others after them by name."""
        return self.models.index(model) if model in self.models else math.inf, model


class Card(BaseModel):
    """Describes one worker on one subject. While it is not `ready`, its manager holds its requests."""

    id: str
    stage: str
    name: str
    subject: str
    started: int
    capabilities: dict[str, Any]
    load: Load
    worker: str = ""  # This identifies the process, which has a card for each of its subjects.
    record: Record = Record()
    stack: StackInfo = StackInfo()
    state: Literal["ready", "unloaded", "loading"] = "ready"
    usage: Usage = Usage()

    @property
    def is_model(self) -> bool:
        return self.stage not in SERVICE_STAGES

    @property
    def voices(self) -> list[str]:
        """Return a speech model's own voices, both built-in and precomputed."""
        return [
            *self.capabilities.get("supported_speakers", ()),
            *self.capabilities.get("precomputed_speakers", ()),
        ]

    def has_voice(self, name: str) -> bool:
        """Return whether the model has this voice, or every voice of this blend."""
        own = set(map(fold_name, self.voices))
        if fold_name(name) in own:
            return True
        parts = {fold_name(part) for part, _ in blend_parts(name)}
        return bool(parts) and parts <= own

    @property
    def upload_forms(self) -> set[int | None]:
        """Return the `embedding_dim` of the uploads that the model can use. That of a sample is None."""
        forms: set[int | None] = {None} if self.capabilities.get("reference_audio") else set()
        return forms | ({self.capabilities.get("embedding_length")} - {None})

    @property
    def stages(self) -> list[str]:
        """Return every stage for which this card's model needs a worker."""
        stages: list[str] = self.capabilities.get("stages", [self.stage])
        return stages

    def to_metadata(self) -> dict[str, str]:
        """Return the card as discovery metadata, which holds only strings. Other values become JSON."""
        fields = self.model_dump().items()
        return {key: value if isinstance(value, str) else json.dumps(value) for key, value in fields}

    @classmethod
    def from_metadata(cls, metadata: dict[str, str]) -> Self:
        nested = ("capabilities", "load", "record", "stack", "usage")
        decoded = {key: json.loads(metadata[key]) for key in nested if key in metadata}
        return cls.model_validate(metadata | decoded)


def missing_workers(names: Iterable[str], cards: list[Card]) -> set[str]:
    """Return the models that have no worker, and the missing stages of the other models."""
    names, live = set(names), {(card.name, card.stage) for card in cards}
    return (names - {card.name for card in cards}) | {
        f"{card.name} ({stage})"
        for card in cards
        for stage in card.stages
        if card.name in names and (card.name, stage) not in live
    }
