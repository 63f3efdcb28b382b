"""Samples the next token of many sequences at once, each with its own sampling parameters and seed.

A new option is a field of `SamplingParams`, a column of its `as_row`, and a step in the `draw` kernel. A step
in the `penalise` kernel can use the slot's state, but most speech networks call `sample` and so skip it.
"""

import secrets
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from omnibus_services.engine.kernels.draw import DRAW
from omnibus_services.engine.kernels.penalise import PENALISE, TokenState
from omnibus_services.engine.kvcache.pool import allocate_pool
from omnibus_services.engine.loading.device import Placement
from omnibus_services.engine.runner.transfer import upload


@dataclass(frozen=True)
class SamplingParams:
    temperature: float = 0.0
    top_k: int = 0  # 0 or less means no limit.
    top_p: float = 1.0
    min_p: float = 0.0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    seed: int = field(default_factory=lambda: secrets.randbits(63))

    def as_row(self) -> NDArray[np.float32]:
        """Pack the parameters for `Sampler`."""
        penalties = (self.frequency_penalty, self.presence_penalty, self.repetition_penalty)
        return np.array([self.temperature, self.top_k, self.top_p, self.min_p, *penalties], np.float32)


class Sampler:
    """Keeps the token counts, logit bias and token mask of each sequence by slot.

    Its methods take a row of `params` and a `uniform` random number for each row of logits.
    """

    def __init__(self, placement: Placement, num_slots: int = 0, vocab_size: int = 1) -> None:
        """A sampler that is used without penalties, biases or masks needs no slots."""
        shape = (num_slots + 1, vocab_size)
        self._state = TokenState(
            output_counts=allocate_pool(placement, *shape, dtype=torch.float32),
            in_prompt=allocate_pool(placement, *shape, dtype=torch.bool),
            bias=allocate_pool(placement, *shape, dtype=torch.float32),
            banned=allocate_pool(placement, *shape, dtype=torch.bool),
            has_bias_or_mask=allocate_pool(placement, num_slots + 1, dtype=torch.bool),
        )
        self._penalise, self._draw = PENALISE.choose(placement), DRAW.choose(placement)
        self._can_sync = placement.can_sync

    def begin(
        self, slot: int, params: SamplingParams, prompt: Sequence[int] = (), output: Sequence[int] = ()
    ) -> None:
        """Reset the slot. `output` holds the tokens so far of a sequence that was preempted."""
        for pool in self._state:
            pool[slot] = 0
        _set_entries(self._state.bias[slot], params.logit_bias)
        _set_entries(self._state.in_prompt[slot], dict.fromkeys(prompt, True))
        _set_entries(self._state.output_counts[slot], Counter(output))
        self._state.has_bias_or_mask[slot] = bool(params.logit_bias)

    def restrict(self, slot: int, allowed: Tensor | None) -> None:
        """Allow only the tokens for which `allowed` is true from now on. None allows all tokens again."""
        self._state.banned[slot] = False if allowed is None else ~allowed
        self._state.has_bias_or_mask[slot] = True

    def __call__(self, logits: Tensor, slots: Tensor, params: Tensor, uniform: Tensor) -> Tensor:
        logits = self._penalise(logits, slots, params[:, 4:], self._state, self._can_sync)
        return self.sample(logits, params, uniform)

    def count(self, slots: Tensor, tokens: Tensor) -> None:
        """Count each slot's new token for the penalties."""
        self._state.output_counts[slots, tokens] += 1

    def sample(self, logits: Tensor, params: Tensor, uniform: Tensor) -> Tensor:
        """Apply temperature, top-k, top-p and min-p. This does not read the state of a slot."""
        return self._draw(logits, params, uniform, self._can_sync)

    def sample_codebooks(self, logits: Tensor, params: Tensor, uniform: Tensor) -> Tensor:
        """Sample from [rows, codebooks, vocab]. A row's codebooks share its `params`."""
        by_codebook = params[:, None].expand(-1, logits.shape[1], -1).flatten(0, 1)
        return self.sample(logits.flatten(0, 1), by_codebook, uniform.flatten()).view(len(logits), -1)

    def sample_with_ras(
        self,
        logits: Tensor,
        params: Tensor,
        uniform: Tensor,
        recent: Tensor,
        max_repeats: Tensor,
        exclude_repeat: bool = False,
    ) -> Tensor:
        """Repetition-aware sampling (RAS) resamples a token that occurs `max_repeats` times in `recent`.

        `logits` is [rows, codebooks, vocab], and `recent` is [rows, steps, codebooks]. `params` and `uniform`
        have an axis for the two attempts after the rows. With `exclude_repeat`, the second must differ.
        """

        def sample_once(attempt: int, logits: Tensor) -> Tensor:
            return self.sample_codebooks(logits, params[:, attempt], uniform[:, attempt])

        tokens = sample_once(0, logits)
        repeated = (recent == tokens[:, None]).sum(1) >= max_repeats[:, None]
        if self._can_sync and not repeated.any():
            return tokens
        return torch.where(
            repeated,
            sample_once(1, logits.scatter(2, tokens[..., None], -torch.inf) if exclude_repeat else logits),
            tokens,
        )


def penalise_recent(logits: Tensor, recent: Tensor, penalty: Tensor) -> Tensor:
    """Apply a repetition penalty to [rows, codebooks, vocab], for the tokens in [rows, codebooks, steps].

    The token `vocab` stands for none. If `recent` has one codebook, all share it.
    """
    seen = recent.new_zeros(*recent.shape[:2], logits.shape[2] + 1, dtype=torch.bool).scatter_(
        2, recent, True
    )
    logits = logits.float()
    return torch.where(seen[..., :-1], torch.where(logits > 0, logits / penalty, logits * penalty), logits)


def _set_entries(row: Tensor, entries: Mapping[int, float]) -> None:
    if entries:
        tokens, values = np.array(list(entries)), np.array(list(entries.values()), np.float32)
        row[upload(tokens, row.device)] = upload(values, row.device).to(row.dtype)
