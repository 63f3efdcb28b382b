"""Implements the sinusoidal embedding of a diffusion or flow timestep."""

import math

import torch
from torch import Tensor
from torch.nn.functional import silu

from omnibus_services.engine.loading.weights import Weights


def sinusoidal_embedding(times: Tensor, width: int, *, cos_first: bool, frequency_shift: int = 0) -> Tensor:
    """Map [rows] to [rows, width]. The keywords are diffusers' flip_sin_to_cos and downscale_freq_shift."""
    half = width // 2
    exponents = torch.arange(half, device=times.device) * -(math.log(10_000) / (half - frequency_shift))
    angles = times[:, None] * exponents.exp()
    return torch.cat([angles.cos(), angles.sin()] if cos_first else [angles.sin(), angles.cos()], -1)


def embed_times(
    weights: Weights,
    first: str,
    second: str,
    times: Tensor,
    *,
    scale: float = 1000,
    cos_first: bool = False,
    frequency_shift: int = 1,
) -> Tensor:
    """Embed times from 0 to 1 through a two-layer MLP. A solver's times are fixed, so this runs at load."""
    width = weights.take(f"{first}.weight").shape[1]
    waves = sinusoidal_embedding(scale * times, width, cos_first=cos_first, frequency_shift=frequency_shift)
    return weights.linear(second)(silu(weights.linear(first)(weights.placement.put(waves))))
