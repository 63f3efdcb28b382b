"""The image decoder's transformer: FLUX's single-stream blocks, steered by a picture's codes."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import gelu, interpolate, layer_norm, rms_norm, scaled_dot_product_attention, silu

from omnibus_services.engine.diffusion.time_embedding import sinusoidal_embedding
from omnibus_services.engine.layers.linear import linear
from omnibus_services.engine.loading.weights import Weights
from omnibus_services.omni.hyperclovax.aspect_ratios import GRID

# What the makers' class takes where a config is silent.
_DEFAULTS: dict[str, Any] = {
    "in_channels": 16,
    "num_heads": 24,
    "depth_single_blocks": 35,
    "axes_dim": (8, 36, 36),
    "theta": 10_000,
}
_TIME_WIDTH = 256


class Flow:
    def __init__(self, config: dict[str, Any], weights: Weights) -> None:
        self._config = config = _DEFAULTS | config
        self.patch = 2 if config.get("use_patchify") else 1
        self.channels: int = config["in_channels"]
        both, placement = weights.take("img_in.weight"), weights.placement
        self._latents_in = linear(both[:, : self.channels], None, placement)
        self._codes_in = linear(both[:, self.channels :], weights.take("img_in.bias"), placement)
        self._time_in, self._time_out, self._mean_in, self._mean_out = (
            weights.linear(f"{part}_in.{end}_layer") for part in ("time", "vector") for end in ("in", "out")
        )
        self._blocks = [
            _Block(weights, f"single_blocks.{n}", config["num_heads"])
            for n in range(config["depth_single_blocks"])
        ]
        self._modulate, self._out = (
            weights.linear(f"final_layer.{part}") for part in ("adaLN_modulation.1", "linear")
        )
        weights.check_all_taken()

    def conditions(self, embedded: Tensor, height: int, width: int) -> tuple[Tensor, Tensor]:
        """All that the codes contribute, once for all steps. Projecting them commutes with resizing them."""
        grid = self._codes_in(embedded).T.reshape(1, -1, GRID, GRID)
        resized = interpolate(grid, (height, width), mode="bilinear").flatten(2).mT.contiguous()
        return resized, self._mean_out(silu(self._mean_in(embedded.mean(0, keepdim=True))))

    def __call__(self, latents: Tensor, times: Tensor, codes: Tensor, mean: Tensor) -> Tensor:
        """`latents` is [rows, channels, height, width], and `times` runs from 1 down to 0."""
        waves = sinusoidal_embedding(1000 * times, _TIME_WIDTH, cos_first=True)
        time = self._time_out(silu(self._time_in(waves.to(mean.dtype))))
        steering, turns = silu(time + mean)[:, None], self._turns(latents)
        hidden = self._latents_in(latents.flatten(2).mT).add_(codes)
        for block in self._blocks:
            hidden = block(hidden, steering, turns)
        return self._out(_modulated(hidden, *self._modulate(steering).chunk(2, -1))).mT.reshape(latents.shape)

    def _turns(self, latents: Tensor) -> Tensor:
        """Rotary positions on three axes, of which the first stands still: [tokens, 1, pairs]."""
        device, (height, width) = latents.device, latents.shape[2:]
        places = torch.cartesian_prod(*(torch.arange(n, device=device) for n in (1, height, width)))
        angles = [
            place[:, None] / self._config["theta"] ** (torch.arange(0, size, 2, device=device) / size)
            for place, size in zip(places.T, self._config["axes_dim"], strict=True)
        ]
        return torch.exp(1j * torch.cat(angles, -1))[:, None]


class _Block:
    def __init__(self, weights: Weights, name: str, heads: int) -> None:
        self._heads = heads
        self._modulate, self._widen, self._narrow = (
            weights.linear(f"{name}.{part}") for part in ("modulation.lin", "linear1", "linear2")
        )
        self._scales = [weights.put(f"{name}.norm.{part}_norm.scale") for part in ("query", "key")]

    def __call__(self, hidden: Tensor, steering: Tensor, turns: Tensor) -> Tensor:
        shift, scale, gate = self._modulate(steering).chunk(3, -1)
        projected, inner = self._widen(_modulated(hidden, shift, scale)).tensor_split(
            [3 * hidden.shape[-1]], -1
        )
        *turning, values = torch.unflatten(projected, -1, (3, self._heads, -1)).unbind(2)
        queries, keys = (_turned(part, gain, turns) for part, gain in zip(turning, self._scales, strict=True))
        attended = scaled_dot_product_attention(
            queries.transpose(1, 2), keys.transpose(1, 2), values.transpose(1, 2)
        )
        joined = torch.cat([attended.transpose(1, 2).flatten(2), gelu(inner, approximate="tanh")], -1)
        return hidden.addcmul_(gate, self._narrow(joined))


def _modulated(hidden: Tensor, shift: Tensor, scale: Tensor) -> Tensor:
    return torch.addcmul(shift, layer_norm(hidden, hidden.shape[-1:], eps=1e-6), 1 + scale)


def _turned(heads: Tensor, gain: Tensor, turns: Tensor) -> Tensor:
    pairs = torch.unflatten(rms_norm(heads, gain.shape, gain, 1e-6).float().contiguous(), -1, (-1, 2))
    return torch.view_as_real(torch.view_as_complex(pairs).mul_(turns)).flatten(-2).to(heads.dtype)
