"""A worker's card: what it serves, as it tells NATS's service discovery."""

import json
from typing import Any, Self

from pydantic import BaseModel


class Load(BaseModel):
    running: int
    queued: int
    max_jobs: int
    max_queue: int


class Card(BaseModel):
    """One live worker."""

    id: str
    stage: str
    name: str
    subject: str
    started: int
    capabilities: dict[str, Any]
    load: Load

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

    def to_metadata(self) -> dict[str, str]:
        """Discovery's metadata holds strings alone, so the other values go as JSON."""
        fields = self.model_dump().items()
        return {key: value if isinstance(value, str) else json.dumps(value) for key, value in fields}

    @classmethod
    def from_metadata(cls, metadata: dict[str, str]) -> Self:
        decoded = {key: json.loads(metadata[key]) for key in ("capabilities", "load")}
        return cls.model_validate(metadata | decoded)
