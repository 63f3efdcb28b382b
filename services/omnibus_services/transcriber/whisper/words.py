"""Finds word timestamps by aligning the decoder's cross-attention with the audio."""

import unicodedata
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from tokenizers.decoders import DecodeStream
from torch import Tensor

_UNSPACED_LANGUAGES = {"zh", "ja", "th", "lo", "my", "yue"}
_MEDIAN_FILTER_WIDTH = 7  # frames


def token_starts(scores: Tensor) -> list[int]:
    """Return each token's first frame. `scores` holds attention logits: [heads, tokens, frames]."""
    weights = scores.float().softmax(-1)
    weights = (weights - weights.mean(1, keepdim=True)) / (weights.std(1, keepdim=True, correction=0) + 1e-9)
    padded = torch.nn.functional.pad(weights, (_MEDIAN_FILTER_WIDTH // 2,) * 2, "replicate")
    return _dtw(-padded.unfold(-1, _MEDIAN_FILTER_WIDTH, 1).median(-1).values.mean(0).cpu().double().numpy())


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


def split_words(tokenizer: Any, tokens: Sequence[int], language: str) -> Iterator[tuple[str, int, int]]:
    """Yield each word without its surrounding punctuation, and the start and stop of its tokens."""
    detokenizer = DecodeStream(skip_special_tokens=True)
    words: list[list[tuple[str, int, int]]] = []
    first = 0
    for after, token in enumerate(tokens, 1):
        if piece := detokenizer.step(tokenizer, token):  # A character may take several tokens.
            if not words or piece[0].isspace() or language in _UNSPACED_LANGUAGES:
                words.append([])
            words[-1].append((piece, first, after))
            first = after
    for pieces in words:
        spoken = [index for index, (piece, _, _) in enumerate(pieces) if not all(map(_is_unspoken, piece))]
        if spoken:
            kept = pieces[spoken[0] : spoken[-1] + 1]
            yield "".join(piece for piece, _, _ in kept).strip(), kept[0][1], kept[-1][2]


def _is_unspoken(character: str) -> bool:
    return character not in "%#&@" and unicodedata.category(character)[0] in "PZ"
