"""A worker's card: what it serves, as it tells NATS's service discovery."""

import json
from collections.abc import Iterable
from typing import Any, Self

from pydantic import BaseModel


class Load(BaseModel):
    running: int
    queued: int
    max_jobs: int
    max_queue: int


class Record(BaseModel):
    """Since the worker started."""

    requests: int = 0
    failures: int = 0  # for which no caller is to blame
    first_audio: float | None = None  # seconds: the median of the latest


class Card(BaseModel):
    """One live worker."""

    id: str
    stage: str
    name: str
    subject: str
    started: int
    capabilities: dict[str, Any]
    load: Load
    worker: str = ""  # the process, which has a card for each of its subjects
    record: Record = Record()

    @property
    def is_model(self) -> bool:
        return self.stage != "voices"

    @property
    def voices(self) -> list[str]:
        """A speech model's own voices, built in and precomputed."""
        return [
            *self.capabilities.get("supported_speakers", ()),
            *self.capabilities.get("precomputed_speakers", ()),
        ]

    @property
    def stages(self) -> list[str]:
        """All that its model needs a worker for."""
        stages: list[str] = self.capabilities.get("stages", [self.stage])
        return stages

    def to_metadata(self) -> dict[str, str]:
        """Discovery's metadata holds strings alone, so the other values go as JSON."""
        fields = self.model_dump().items()
        return {key: value if isinstance(value, str) else json.dumps(value) for key, value in fields}

    @classmethod
    def from_metadata(cls, metadata: dict[str, str]) -> Self:
        decoded = {
            key: json.loads(metadata[key]) for key in ("capabilities", "load", "record") if key in metadata
        }
        return cls.model_validate(metadata | decoded)


def missing(names: Iterable[str], cards: list[Card]) -> set[str]:
    """The models that have no worker, and the stages that the others lack."""
    names, live = set(names), {(card.name, card.stage) for card in cards}
    return (names - {card.name for card in cards}) | {
        f"{card.name} ({stage})"
        for card in cards
        for stage in card.stages
        if card.name in names and (card.name, stage) not in live
    }
