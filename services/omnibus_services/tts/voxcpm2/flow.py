"""Makes the next patch of latents out of noise, guided by the language models and the patch before."""

import math

import torch
from torch import Tensor
from torch.nn.functional import silu

from omnibus_services.engine.attention import Whole
from omnibus_services.engine.transformer import Layout, Transformer
from omnibus_services.engine.weights import Weights

_NAME = "feat_decoder.estimator"


class Flow:
    def __init__(self, layout: Layout, weights: Weights, width: int, steps: int, mean_mode: bool) -> None:
        self._placement = weights.placement
        self._estimator = Transformer(layout, weights, f"{_NAME}.decoder")
        self._noisy_in, self._previous_in, self._out = (
            weights.linear(f"{_NAME}.{part}_proj") for part in ("in", "cond", "out")
        )
        even = torch.linspace(1, 0, steps + 1)
        times = even + (torch.cos(math.pi / 2 * even) - 1 + even)
        times = times[max(1, int(0.04 * len(times))) :]  # the makers' solver stands still for its first steps
        strides = times[:-1] - times[1:]
        self._strides: list[float] = strides.tolist()
        self._times = _time_embeddings(weights, "time_mlp", times[:-1], width)
        self._times += _time_embeddings(weights, "delta_time_mlp", strides * mean_mode, width)

    def __call__(self, conditions: Tensor, previous: Tensor, noise: Tensor, guidance: Tensor) -> Tensor:
        """`conditions` is [rows, 2, width]. The patches are float32 [rows, latents, size]."""
        rows, dtype = len(noise), conditions.dtype
        # The second half of the batch is the same without its conditions.
        conditions = torch.cat([conditions, torch.zeros_like(conditions)])
        previous = self._previous_in(previous.to(dtype)).repeat(2, 1, 1)
        patch, guidance = noise, guidance[:, None, None]
        for time, stride in zip(self._times, self._strides, strict=True):
            noisy = self._noisy_in(patch.to(dtype)).repeat(2, 1, 1)
            tokens = torch.cat([conditions, time.expand(2 * rows, 1, -1), previous, noisy], 1)
            hidden = self._estimator(tokens, Whole(tokens))[:, -patch.shape[1] :]
            guided, free = self._out(hidden.contiguous()).float().chunk(2)
            free = free * (guided * free).sum((1, 2), True) / (free.square().sum((1, 2), True) + 1e-8)
            patch = patch - stride * (free + guidance * (guided - free))
        return patch


def _time_embeddings(weights: Weights, name: str, times: Tensor, width: int) -> Tensor:
    half = width // 2
    angles = 1000 * times[:, None] * torch.exp(torch.arange(half) * -(math.log(10_000) / (half - 1)))
    first, second = (weights.linear(f"{_NAME}.{name}.linear_{n}") for n in (1, 2))
    return second(silu(first(weights.placement.put(torch.cat([angles.sin(), angles.cos()], -1)))))
