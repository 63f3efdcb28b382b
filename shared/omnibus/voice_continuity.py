"""Keeps one voice across a text that is sent as several requests."""

import random
from typing import Any

from omnibus.protocol.requests.speech import MAX_OPENING_CHARACTERS, MAX_OPENING_PIECES


class VoiceContinuity:
    """Lets any worker reproduce a sampled voice, from the seed and the first pieces of text."""

    def __init__(self, seed: int | None) -> None:
        self._seed = random.getrandbits(63) if seed is None else seed
        self._opening: list[str] = []

    def fields_for(self, piece: str) -> dict[str, Any]:
        """Return the fields to add to the request for the next piece of text."""
        earlier = self._opening
        self._opening = [*earlier, piece[:MAX_OPENING_CHARACTERS]][:MAX_OPENING_PIECES]
        return {"seed": self._seed, "opening": earlier}
