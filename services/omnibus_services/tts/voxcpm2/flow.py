"""Makes the next patch of latents out of noise, guided by the language models and the patch before."""

import math

import torch
from torch import Tensor

from omnibus_services.engine.diffusion.guidance import append_unconditional, apply_guidance
from omnibus_services.engine.diffusion.time_embedding import embed_times
from omnibus_services.engine.layers.attention import BidirectionalAttention
from omnibus_services.engine.loading.weights import Weights
from omnibus_services.engine.transformer import Transformer, TransformerConfig

_NAME = "feat_decoder.estimator"


class Flow:
    def __init__(self, layout: TransformerConfig, weights: Weights, steps: int, mean_mode: bool) -> None:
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
        self._times = _embedded(weights, "time_mlp", times[:-1])
        self._times += _embedded(weights, "delta_time_mlp", strides * mean_mode)

    def __call__(self, conditions: Tensor, previous: Tensor, noise: Tensor, guidance: Tensor) -> Tensor:
        """`conditions` is [rows, 2, width]. The patches are float32 [rows, latents, size]."""
        rows, dtype = len(noise), conditions.dtype
        conditions = append_unconditional(conditions)
        previous = self._previous_in(previous.to(dtype)).repeat(2, 1, 1)
        patch, guidance = noise, guidance[:, None, None]
        for time, stride in zip(self._times, self._strides, strict=True):
            noisy = self._noisy_in(patch.to(dtype)).repeat(2, 1, 1)
            tokens = torch.cat([conditions, time.expand(2 * rows, 1, -1), previous, noisy], 1)
            hidden = self._estimator(tokens, BidirectionalAttention(tokens))[:, -patch.shape[1] :]
            guided, free = self._out(hidden.contiguous()).float().chunk(2)
            free = free * (guided * free).sum((1, 2), True) / (free.square().sum((1, 2), True) + 1e-8)
            patch = patch - stride * apply_guidance(guided, free, guidance)
        return patch


def _embedded(weights: Weights, name: str, times: Tensor) -> Tensor:
    return embed_times(weights, f"{_NAME}.{name}.linear_1", f"{_NAME}.{name}.linear_2", times)
