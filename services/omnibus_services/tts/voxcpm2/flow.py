"""Generates the next latent patch by flow matching, from the language models and the previous patch."""

import math

import torch
from torch import Tensor

from omnibus_services.engine.diffusion.guidance import append_unconditional, apply_guidance
from omnibus_services.engine.diffusion.time_embedding import embed_times
from omnibus_services.engine.layers.attention import BidirectionalAttention
from omnibus_services.engine.loading.weights import Weights
from omnibus_services.engine.transformer import Transformer, TransformerConfig

_NAME = "feat_decoder.estimator"


class VoxCPM2Flow:
    def __init__(
        self, transformer_config: TransformerConfig, weights: Weights, steps: int, mean_mode: bool
    ) -> None:
        self._placement = weights.placement
        self._estimator = Transformer(transformer_config, weights, f"{_NAME}.decoder")
        self._in_proj, self._previous_proj, self._out_proj = (
            weights.linear(f"{_NAME}.{part}_proj") for part in ("in", "cond", "out")
        )
        uniform = torch.linspace(1, 0, steps + 1)
        times = uniform + (torch.cos(math.pi / 2 * uniform) - 1 + uniform)
        # The reference implementation's solver has zero velocity in its first steps.
        times = times[max(1, int(0.04 * len(times))) :]
        step_sizes = times[:-1] - times[1:]
        self._step_sizes: list[float] = step_sizes.tolist()
        self._time_embeddings = _embed_times(weights, "time_mlp", times[:-1])
        self._time_embeddings += _embed_times(weights, "delta_time_mlp", step_sizes * mean_mode)

    def __call__(self, conditions: Tensor, previous: Tensor, noise: Tensor, guidance_scale: Tensor) -> Tensor:
        """`conditions` is [rows, 2, width]. The patches are float32 [rows, latents, size]."""
        rows, dtype = len(noise), conditions.dtype
        conditions = append_unconditional(conditions)
        previous = self._previous_proj(previous.to(dtype)).repeat(2, 1, 1)
        patch, guidance_scale = noise, guidance_scale[:, None, None]
        for time, step_size in zip(self._time_embeddings, self._step_sizes, strict=True):
            noisy = self._in_proj(patch.to(dtype)).repeat(2, 1, 1)
            tokens = torch.cat([conditions, time.expand(2 * rows, 1, -1), previous, noisy], 1)
            hidden = self._estimator(tokens, BidirectionalAttention(tokens))[:, -patch.shape[1] :]
            conditional, unconditional = self._out_proj(hidden.contiguous()).float().chunk(2)
            unconditional = (
                unconditional
                * (conditional * unconditional).sum((1, 2), True)
                / (unconditional.square().sum((1, 2), True) + 1e-8)
            )
            patch = patch - step_size * apply_guidance(conditional, unconditional, guidance_scale)
        return patch


def _embed_times(weights: Weights, name: str, times: Tensor) -> Tensor:
    return embed_times(weights, f"{_NAME}.{name}.linear_1", f"{_NAME}.{name}.linear_2", times)
