"""Describes a model's frames, so that frames from a caller are checked before they reach the device."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from omnibus_services.voices.voice import MAX_ABS_VALUE


@dataclass(frozen=True)
class FrameFormat:
    width: int
    codebook_sizes: Sequence[int] = ()  # A frame of latents has none.
    patch_size: int = 1  # The model reads this many frames at one position.

    @classmethod
    def of_codes(cls, codebook_sizes: Sequence[int]) -> Self:
        return cls(len(codebook_sizes), codebook_sizes)

    def find_fault(self, frames: NDArray[Any], max_frames: int) -> str | None:
        """Return the rule that `frames` break, or None if the model can read them."""
        if frames.dtype != np.float32 or frames.shape[1:] != (self.width,):
            return f"must be float32 of the shape [n, {self.width}]"
        if not 0 < len(frames) <= max_frames:
            return f"must number 1 to {max_frames}"
        if len(frames) % self.patch_size:
            return f"must number a multiple of {self.patch_size}"
        if not (np.abs(frames) <= MAX_ABS_VALUE).all():
            return f"must be finite, and within ±{MAX_ABS_VALUE:,}"
        if self.codebook_sizes and ((frames < 0) | (frames >= self.codebook_sizes) | (frames % 1 != 0)).any():
            return "must hold only codes that the model's codebooks have"
        return None
