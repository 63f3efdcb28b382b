"""Aligns tokens with the audio, by dynamic time warping (DTW) over the decoder's cross-attention."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor


def token_starts(scores: Tensor) -> list[int]:
    """Return each token's first frame. `scores` holds attention logits: [heads, tokens, frames]."""
    weights = scores.float().softmax(-1)
    weights = (weights - weights.mean(1, keepdim=True)) / (weights.std(1, keepdim=True, correction=0) + 1e-9)
    return _dtw(-weights.mean(0).cpu().double().numpy())


def _dtw(costs: NDArray[Any]) -> list[int]:
    """Run dynamic time warping row by row, and return the column at which the path enters each row."""
    best = costs[0].cumsum()
    columns, rows = np.arange(len(best)), []
    for row in costs[1:]:
        diagonal = np.concatenate([[np.inf], best[:-1]])
        running = row.cumsum()
        on_entering = np.minimum(best, diagonal) - (running - row)
        lowest = np.minimum.accumulate(on_entering)
        rows.append((np.maximum.accumulate(np.where(on_entering == lowest, columns, 0)), diagonal < best))
        best = lowest + running
    starts, column = [], len(best) - 1
    for entry, by_diagonal in reversed(rows):
        starts.append(int(entry[column]))
        column = starts[-1] - int(by_diagonal[starts[-1]])
    return [0, *reversed(starts)]
