"""Samples the next token of many sequences at once, each with its own sampling parameters and seed.

A new option is a field of `SamplingParams`, a column of its `as_row`, and a step in `Sampler.sample`. A step
in `Sampler.__call__` can use the slot's state, but most speech networks call `sample` and so skip it.
"""

import secrets
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from omnibus_services.engine.kvcache.pool import allocate_pool
from omnibus_services.engine.loading.device import Placement
from omnibus_services.engine.runner.transfer import upload

# Below this, dividing by the temperature overflows, and the choice is greedy anyway.
_MIN_TEMPERATURE = 1e-4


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
        self._bias = allocate_pool(placement, *shape, dtype=torch.float32)
        self._output_counts = allocate_pool(placement, *shape, dtype=torch.float32)
        self._in_prompt = allocate_pool(placement, *shape, dtype=torch.bool)
        self._banned = allocate_pool(placement, *shape, dtype=torch.bool)
        self._has_bias_or_mask = allocate_pool(placement, num_slots + 1, dtype=torch.bool)
        self._can_sync = placement.can_sync

    def begin(
        self, slot: int, params: SamplingParams, prompt: Sequence[int] = (), output: Sequence[int] = ()
    ) -> None:
        """Reset the slot. `output` holds the tokens so far of a sequence that was preempted."""
        for pool in (self._bias, self._output_counts, self._in_prompt, self._banned):
            pool[slot] = 0
        _set_entries(self._bias[slot], params.logit_bias)
        _set_entries(self._in_prompt[slot], dict.fromkeys(prompt, True))
        _set_entries(self._output_counts[slot], Counter(output))
        self._has_bias_or_mask[slot] = bool(params.logit_bias)

    def restrict(self, slot: int, allowed: Tensor | None) -> None:
        """Allow only the tokens for which `allowed` is true from now on. None allows all tokens again."""
        self._banned[slot] = False if allowed is None else ~allowed
        self._has_bias_or_mask[slot] = True

    def __call__(self, logits: Tensor, slots: Tensor, params: Tensor, uniform: Tensor) -> Tensor:
        frequency, presence, repetition = params[:, 4:7, None].unbind(1)
        logits = logits.float()
        if self._any_row_needs((frequency != 0) | (presence != 0) | (repetition != 1)):
            counts = self._output_counts[slots]
            penalised = torch.where(logits > 0, logits / repetition, logits * repetition)
            logits = torch.where((counts > 0) | self._in_prompt[slots], penalised, logits)
            logits = logits - frequency * counts - presence * (counts > 0)
        if self._any_row_needs(self._has_bias_or_mask[slots]):
            logits = logits + self._bias.index_select(0, slots)
            logits.masked_fill_(self._banned.index_select(0, slots), -torch.inf)
        return self.sample(logits, params, uniform)

    def count(self, slots: Tensor, tokens: Tensor) -> None:
        """Count each slot's new token for the penalties."""
        self._output_counts[slots, tokens] += 1

    def sample(self, logits: Tensor, params: Tensor, uniform: Tensor) -> Tensor:
        """Apply temperature, top-k, top-p and min-p. This does not read the state of a slot."""
        temperature, top_k, top_p, min_p = params[:, :4, None].unbind(1)
        logits = logits.float()
        best, tokens = logits.max(-1, keepdim=True)
        if self._any_row_needs(temperature >= _MIN_TEMPERATURE):
            # These are not normalised: the largest is 1, as `min_p` needs.
            probs = ((logits - best) / temperature.clamp(min=_MIN_TEMPERATURE)).exp_()
            cutoff = min_p
            if self._any_row_needs((top_k > 0) | (top_p < 1)):
                cutoff = torch.maximum(cutoff, _top_k_top_p_cutoff(probs, top_k, top_p))
            cumulative = probs.masked_fill_(probs < cutoff, 0).cumsum(-1)
            sampled = torch.searchsorted(cumulative, uniform[:, None] * cumulative[:, -1:], right=True)
            tokens = torch.where(
                temperature >= _MIN_TEMPERATURE, sampled.clamp(max=logits.shape[-1] - 1), tokens
            )
        return tokens[:, 0]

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
        if not self._any_row_needs(repeated):
            return tokens
        return torch.where(
            repeated,
            sample_once(1, logits.scatter(2, tokens[..., None], -torch.inf) if exclude_repeat else logits),
            tokens,
        )

    def _any_row_needs(self, by_row: Tensor) -> bool:
        return not self._can_sync or bool(by_row.any())


def _set_entries(row: Tensor, entries: Mapping[int, float]) -> None:
    if entries:
        tokens, values = np.array(list(entries)), np.array(list(entries.values()), np.float32)
        row[upload(tokens, row.device)] = upload(values, row.device).to(row.dtype)


def _top_k_top_p_cutoff(probs: Tensor, top_k: Tensor, top_p: Tensor) -> Tensor:
    """Return the smallest probability that survives top-k and then top-p."""
    ordered = probs.sort(descending=True).values
    ranks = torch.arange(probs.shape[-1], device=probs.device)
    ordered = ordered.masked_fill_((ranks >= top_k) & (top_k > 0), 0)
    cumulative = ordered.cumsum(-1)
    last = torch.searchsorted(cumulative, top_p * cumulative[:, -1:]).clamp(max=probs.shape[-1] - 1)
    return ordered.gather(-1, last) * ((top_k > 0) | (top_p < 1))
