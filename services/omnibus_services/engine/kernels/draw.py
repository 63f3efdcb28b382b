"""Draws one token for each row of logits."""

from collections.abc import Iterator

import torch
from torch import Tensor

from omnibus_services.engine.kernels.kernel import Kernel, RandomTensors

# Below this, dividing by the temperature overflows, and the choice is greedy anyway.
MIN_TEMPERATURE = 1e-4


def draw(logits: Tensor, params: Tensor, uniform: Tensor, can_sync: bool = False) -> Tensor:
    """Return the token at which the cumulative probability, in the vocabulary's order, passes `uniform`.

    A row of `params` starts with temperature, top-k, top-p and min-p. With `can_sync`, the steps that no row
    needs are skipped.
    """
    logits = logits.float()
    if can_sync and (params.numpy()[:, 0] < MIN_TEMPERATURE).all():
        return torch.from_numpy(logits.numpy().argmax(-1))
    temperature, top_k, top_p, min_p = params[:, :4, None].unbind(1)
    best, tokens = logits.max(-1, keepdim=True)
    # These are not normalised: the largest is 1, as `min_p` needs.
    probs = ((logits - best) / temperature.clamp(min=MIN_TEMPERATURE)).exp_()
    cutoff = min_p
    if not can_sync or ((top_k > 0) | (top_p < 1)).any():
        cutoff = torch.maximum(cutoff, _top_k_top_p_cutoff(probs, top_k, top_p))
    cumulative = probs.masked_fill_(probs < cutoff, 0).cumsum(-1)
    sampled = torch.searchsorted(cumulative, uniform[:, None] * cumulative[:, -1:], right=True)
    return torch.where(temperature >= MIN_TEMPERATURE, sampled.clamp(max=logits.shape[-1] - 1), tokens)[:, 0]


def _top_k_top_p_cutoff(probs: Tensor, top_k: Tensor, top_p: Tensor) -> Tensor:
    """Return the smallest probability that survives top-k and then top-p."""
    ordered = probs.sort(descending=True).values
    ranks = torch.arange(probs.shape[-1], device=probs.device)
    ordered = ordered.masked_fill_((ranks >= top_k) & (top_k > 0), 0)
    cumulative = ordered.cumsum(-1)
    last = torch.searchsorted(cumulative, top_p * cumulative[:, -1:]).clamp(max=probs.shape[-1] - 1)
    return ordered.gather(-1, last) * ((top_k > 0) | (top_p < 1))


def _examples(random: RandomTensors) -> Iterator[tuple[Tensor, ...]]:
    settings = [[0, 0, 1, 0], [1, 0, 1, 0], [2, 5, 1, 0], [1.5, 0, 0.6, 0], [2, 50, 0.8, 0], [2, 0, 1, 0.3]]
    params = torch.tensor(settings, device=random.device)
    for vocab_size in (2048, 9000):
        yield 4 * random(len(params), vocab_size), params, random(len(params)).float().sigmoid()


DRAW = Kernel(draw, _examples)
