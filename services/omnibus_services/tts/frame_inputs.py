"""Builds the inputs of a frame model's prefill and decode steps."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from omnibus_services.engine.codec.streaming import CodecFrame

Position = tuple[int, tuple[int, ...]]  # A prompt position is a token and one code for each codebook.


def to_columns(positions: Sequence[Sequence[Any]]) -> list[torch.Tensor]:
    """Transpose prompt positions into one tensor for each input of `read`."""
    return [torch.from_numpy(np.array(column)) for column in zip(*positions, strict=True)]


def recent_semantic_tokens(rows: list[CodecFrame], count: int) -> NDArray[np.int64]:
    """Return the last codes of the first codebook as [count, 1], padded on the left with -1."""
    return np.array(([[-1]] * count + [row[:1] for row in rows[-count:]])[-count:], np.int64)
