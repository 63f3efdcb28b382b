"""One speaker for a text that is sent as several requests."""

import random
from typing import Any

from omnibus.requests import MAX_OPENING_CHARACTERS


class Narration:
    """A model may invent its voice. The seed and the first piece tell any of its workers which one it was."""

    def __init__(self, seed: int | None) -> None:
        self._seed = random.getrandbits(63) if seed is None else seed
        self._opening: str | None = None

    def fields_for(self, piece: str) -> dict[str, Any]:
        """To go with it in its request."""
        fields, start = {"seed": self._seed, "opening": self._opening}, piece[:MAX_OPENING_CHARACTERS]
        if self._opening is None and any(map(str.isalnum, start)):
            self._opening = start
        return fields
