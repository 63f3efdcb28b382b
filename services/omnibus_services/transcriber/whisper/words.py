"""When each word was said, from where the decoder looked as it wrote it."""

import unicodedata
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from tokenizers.decoders import DecodeStream
from torch import Tensor

_UNSPACED_LANGUAGES = {"zh", "ja", "th", "lo", "my", "yue"}
_SMOOTHING = 7  # frames


def token_starts(scores: Tensor) -> list[int]:
    """Each token's first frame. `scores` is attention before its softmax: [heads, tokens, frames]."""
    weights = scores.float().softmax(-1)
    weights = (weights - weights.mean(1, keepdim=True)) / (weights.std(1, keepdim=True, correction=0) + 1e-9)
    padded = torch.nn.functional.pad(weights, (_SMOOTHING // 2,) * 2, "replicate")
    return _cheapest_path(-padded.unfold(-1, _SMOOTHING, 1).median(-1).values.mean(0).cpu().double().numpy())


def _cheapest_path(costs: NDArray[Any]) -> list[int]:
    """Dynamic time warping, a row at a time: the column at which the path enters each row."""
    best = costs[0].cumsum()
    columns, rows = np.arange(len(best)), []
    for row in costs[1:]:
        diagonal = np.concatenate([[np.inf], best[:-1]])
        running = row.cumsum()
        on_entering = np.minimum(best, diagonal) - (running - row)
        least = np.minimum.accumulate(on_entering)
        rows.append((np.maximum.accumulate(np.where(on_entering == least, columns, 0)), diagonal < best))
        best = least + running
    starts, column = [], len(best) - 1
    for entry, by_diagonal in reversed(rows):
        starts.append(int(entry[column]))
        column = starts[-1] - int(by_diagonal[starts[-1]])
    return [0, *reversed(starts)]


def spelt_words(tokenizer: Any, tokens: Sequence[int], language: str) -> Iterator[tuple[str, int, int]]:
    """Each word without the punctuation around it, its first token, and the token after its last."""
    letters = DecodeStream(skip_special_tokens=True)
    words: list[list[tuple[str, int, int]]] = []
    first = 0
    for after, token in enumerate(tokens, 1):
        if piece := letters.step(tokenizer, token):  # a character may take several tokens
            if not words or piece[0].isspace() or language in _UNSPACED_LANGUAGES:
                words.append([])
            words[-1].append((piece, first, after))
            first = after
    for pieces in words:
        spoken = [index for index, (piece, _, _) in enumerate(pieces) if not all(map(_is_silent, piece))]
        if spoken:
            kept = pieces[spoken[0] : spoken[-1] + 1]
            yield "".join(piece for piece, _, _ in kept).strip(), kept[0][1], kept[-1][2]


def _is_silent(character: str) -> bool:
    return character not in "%#&@" and unicodedata.category(character)[0] in "PZ"
