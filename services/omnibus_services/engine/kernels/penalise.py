"""Applies each sequence's penalties, logit bias and token mask to its logits."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from omnibus_services.engine.kernels.kernel import Kernel, RandomTensors


class TokenState(NamedTuple):
    """All but the last are [slots, vocab]."""

    output_counts: Tensor
    in_prompt: Tensor
    bias: Tensor
    banned: Tensor
    has_bias_or_mask: Tensor  # [slots]


def penalise(
    logits: Tensor, slots: Tensor, penalties: Tensor, state: TokenState, can_sync: bool = False
) -> Tensor:
    """Return float32 logits. A row of `penalties` has the frequency, presence and repetition penalty.

    With `can_sync`, the steps that no row needs are skipped. Those checks avoid torch, whose smallest call
    is slow once the weights have pushed its code out of the processor's cache.
    """
    logits = logits.float()
    if not can_sync or any(row != [0, 0, 1] for row in penalties.tolist()):
        frequency, presence, repetition = penalties[..., None].unbind(1)
        counts = state.output_counts[slots]
        penalised = torch.where(logits > 0, logits / repetition, logits * repetition)
        logits = torch.where((counts > 0) | state.in_prompt[slots], penalised, logits)
        logits = logits - frequency * counts - presence * (counts > 0)
    if not can_sync or state.has_bias_or_mask.numpy()[slots.numpy()].any():
        logits = logits + state.bias.index_select(0, slots)
        logits.masked_fill_(state.banned.index_select(0, slots), -torch.inf)
    return logits


def _examples(random: RandomTensors) -> Iterator[tuple[Any, ...]]:
    counts, in_prompt, bias, banned = random(4, 4, 1500).float()
    slots = torch.tensor([3, 0, 2, 1], device=random.device)
    has_bias_or_mask = slots > 0
    bias, banned = bias * has_bias_or_mask[:, None], (banned > 1) & has_bias_or_mask[:, None]
    state = TokenState(counts.round().relu(), in_prompt > 0, bias, banned, has_bias_or_mask)
    penalties = torch.tensor([[0.5, 0, 1], [0, 0, 1.5], [0, 0, 1], [0, -1, 1]], device=random.device)
    yield random(4, 1500), slots, penalties, state


PENALISE = Kernel(penalise, _examples)
