"""The image decoder's transformer has FLUX's single-stream blocks, conditioned on an image's codes."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import gelu, interpolate, layer_norm, rms_norm, scaled_dot_product_attention, silu

from omnibus_services.engine.diffusion.time_embedding import sinusoidal_embedding
from omnibus_services.engine.layers.linear import linear
from omnibus_services.engine.loading.weights import Weights
from omnibus_services.omni.hyperclovax.aspect_ratios import GRID

# The reference implementation has these defaults for keys that a config omits.
_DEFAULTS: dict[str, Any] = {
    "in_channels": 16,
    "num_heads": 24,
    "depth_single_blocks": 35,
    "axes_dim": (8, 36, 36),
    "theta": 10_000,
}
_TIME_WIDTH = 256


class FluxTransformer:
    def __init__(self, config: dict[str, Any], weights: Weights) -> None:
        self._config = config = _DEFAULTS | config
        self.patch_size = 2 if config.get("use_patchify") else 1
        self.channels: int = config["in_channels"]
        input_weight, placement = weights.take("img_in.weight"), weights.placement
        self._latents_in = linear(input_weight[:, : self.channels], None, placement)
        self._codes_in = linear(input_weight[:, self.channels :], weights.take("img_in.bias"), placement)
        self._time_in, self._time_out, self._pooled_in, self._pooled_out = (
            weights.linear(f"{part}_in.{end}_layer") for part in ("time", "vector") for end in ("in", "out")
        )
        self._blocks = [
            _SingleStreamBlock(weights, f"single_blocks.{n}", config["num_heads"])
            for n in range(config["depth_single_blocks"])
        ]
        self._modulation, self._out = (
            weights.linear(f"final_layer.{part}") for part in ("adaLN_modulation.1", "linear")
        )
        weights.check_all_taken()

    def condition(self, embedded: Tensor, height: int, width: int) -> tuple[Tensor, Tensor]:
        """Compute the codes' conditioning once for all steps. Projecting them commutes with resizing them."""
        grid = self._codes_in(embedded).T.reshape(1, -1, GRID, GRID)
        resized = interpolate(grid, (height, width), mode="bilinear").flatten(2).mT.contiguous()
        return resized, self._pooled_out(silu(self._pooled_in(embedded.mean(0, keepdim=True))))

    def __call__(self, latents: Tensor, times: Tensor, codes: Tensor, pooled: Tensor) -> Tensor:
        """Predict the velocity. `latents` is [rows, channels, height, width]; `times` fall from 1 to 0."""
        time_features = sinusoidal_embedding(1000 * times, _TIME_WIDTH, cos_first=True)
        time = self._time_out(silu(self._time_in(time_features.to(pooled.dtype))))
        modulation_input, rotary = silu(time + pooled)[:, None], self._rotary(latents)
        hidden = self._latents_in(latents.flatten(2).mT).add_(codes)
        for block in self._blocks:
            hidden = block(hidden, modulation_input, rotary)
        shift, scale = self._modulation(modulation_input).chunk(2, -1)
        return self._out(_modulate(hidden, shift, scale)).mT.reshape(latents.shape)

    def _rotary(self, latents: Tensor) -> Tensor:
        """Return complex rotary embeddings, [tokens, 1, pairs], on three axes. The first is constant."""
        device, (height, width) = latents.device, latents.shape[2:]
        positions = torch.cartesian_prod(*(torch.arange(n, device=device) for n in (1, height, width)))
        angles = [
            position[:, None] / self._config["theta"] ** (torch.arange(0, size, 2, device=device) / size)
            for position, size in zip(positions.T, self._config["axes_dim"], strict=True)
        ]
        return torch.exp(1j * torch.cat(angles, -1))[:, None]


class _SingleStreamBlock:
    def __init__(self, weights: Weights, name: str, num_heads: int) -> None:
        self._num_heads = num_heads
        self._modulation, self._linear1, self._linear2 = (
            weights.linear(f"{name}.{part}") for part in ("modulation.lin", "linear1", "linear2")
        )
        self._qk_norm_weights = [weights.put(f"{name}.norm.{part}_norm.scale") for part in ("query", "key")]

    def __call__(self, hidden: Tensor, modulation_input: Tensor, rotary: Tensor) -> Tensor:
        shift, scale, gate = self._modulation(modulation_input).chunk(3, -1)
        qkv, mlp_hidden = self._linear1(_modulate(hidden, shift, scale)).tensor_split(
            [3 * hidden.shape[-1]], -1
        )
        *queries_and_keys, values = torch.unflatten(qkv, -1, (3, self._num_heads, -1)).unbind(2)
        queries, keys = (
            _norm_and_rotate(part, weight, rotary)
            for part, weight in zip(queries_and_keys, self._qk_norm_weights, strict=True)
        )
        attended = scaled_dot_product_attention(
            queries.transpose(1, 2), keys.transpose(1, 2), values.transpose(1, 2)
        )
        joined = torch.cat([attended.transpose(1, 2).flatten(2), gelu(mlp_hidden, approximate="tanh")], -1)
        return hidden.addcmul_(gate, self._linear2(joined))


def _modulate(hidden: Tensor, shift: Tensor, scale: Tensor) -> Tensor:
    return torch.addcmul(shift, layer_norm(hidden, hidden.shape[-1:], eps=1e-6), 1 + scale)


def _norm_and_rotate(heads: Tensor, weight: Tensor, rotary: Tensor) -> Tensor:
    pairs = torch.unflatten(rms_norm(heads, weight.shape, weight, 1e-6).float().contiguous(), -1, (-1, 2))
    return torch.view_as_real(torch.view_as_complex(pairs).mul_(rotary)).flatten(-2).to(heads.dtype)
