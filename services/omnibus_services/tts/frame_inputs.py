"""Builds the inputs of a frame model's prefill and decode steps."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from omnibus_services.engine.codec.streaming import CodecFrame

Position = tuple[int, tuple[int, ...]]  # of a prompt: a token, and a code of each book


def to_columns(positions: Sequence[Sequence[Any]]) -> list[torch.Tensor]:
    """As a model's `read` takes them."""
    return [torch.from_numpy(np.array(column)) for column in zip(*positions, strict=True)]


def recent_semantic_tokens(rows: list[CodecFrame], count: int) -> NDArray[np.int64]:
    """The first book's last codes, [count, 1], behind -1 while there are too few."""
    return np.array(([[-1]] * count + [row[:1] for row in rows[-count:]])[-count:], np.int64)
