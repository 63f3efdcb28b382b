"""One speaker for a text that is sent as several requests."""

import random
from typing import Any

from omnibus.protocol.requests.speech import MAX_OPENING_CHARACTERS, MAX_OPENING_PIECES


class VoiceContinuity:
    """A model may invent its voice. The seed and the first pieces tell its workers which one it was."""

    def __init__(self, seed: int | None) -> None:
        self._seed = random.getrandbits(63) if seed is None else seed
        self._opening: list[str] = []

    def fields_for(self, piece: str) -> dict[str, Any]:
        """To go with it in its request."""
        earlier = self._opening
        self._opening = [*earlier, piece[:MAX_OPENING_CHARACTERS]][:MAX_OPENING_PIECES]
        return {"seed": self._seed, "opening": earlier}
