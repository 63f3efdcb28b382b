"""Implements the layers of WeNet's conformer, whose attention adds a score for each position.

Sizes come from the weights, and a layer has a convolution module if the weights have one.
"""

import math

import torch
from torch import Tensor
from torch.nn.functional import conv1d, glu, scaled_dot_product_attention, silu

from omnibus_services.engine.layers.linear import linear
from omnibus_services.engine.layers.norm import load_layer_norm
from omnibus_services.engine.layers.padding import valid_frames
from omnibus_services.engine.loading.weights import Weights


class Conformer:
    """The caller embeds the input, scales it by the root of its width, and applies the final norm."""

    def __init__(self, weights: Weights, name: str, eps: float, table: Tensor | None = None) -> None:
        """`name` is that of the list of layers.

        Attention scores the distance from each query to each key, as in Transformer-XL. With a `table` of
        [positions, width], it scores the key's own position instead.
        """
        self._layers = [_Layer(weights, f"{name}.{n}", eps) for n in range(max(weights.count(name), 1))]
        self._table = None if table is None else weights.placement.put(table)

    def __call__(self, hidden: Tensor, lengths: Tensor) -> Tensor:
        """`hidden` is [rows, time, width]. No row's first `lengths` positions depend on its padding."""
        _, time, width = hidden.shape
        padding = ~valid_frames(hidden, lengths)[..., 0]
        if self._table is None:
            distances = torch.arange(time - 1, -time, -1, device=hidden.device)
            steps = torch.arange(0, width, 2, device=hidden.device)
            angles = distances[:, None] * torch.exp(steps * (-math.log(10_000) / width))
            positions = torch.stack([angles.sin(), angles.cos()], 2).flatten(1).to(hidden.dtype)
        else:
            positions = self._table[:time]
        for layer in self._layers:
            hidden = layer(hidden, positions, padding)
        return hidden


class _Layer:
    def __init__(self, weights: Weights, name: str, eps: float) -> None:
        self._attention = _Attention(weights, f"{name}.self_attn")
        self._attention_norm = load_layer_norm(weights, f"{name}.norm_mha", eps)
        self._mlp_norm = load_layer_norm(weights, f"{name}.norm_ff", eps)
        self._up, self._down = (weights.linear(f"{name}.feed_forward.w_{n}") for n in (1, 2))
        self._convolution = None
        if f"{name}.norm_conv.weight" in weights:
            self._convolution = _ConvolutionModule(weights, f"{name}.conv_module")
            self._convolution_norm = load_layer_norm(weights, f"{name}.norm_conv", eps)
            self._final_norm = load_layer_norm(weights, f"{name}.norm_final", eps)

    def __call__(self, hidden: Tensor, positions: Tensor, padding: Tensor) -> Tensor:
        hidden = hidden + self._attention(self._attention_norm(hidden), positions, padding)
        if self._convolution:
            hidden = hidden + self._convolution(self._convolution_norm(hidden), padding)
        hidden = hidden + self._down(silu(self._up(self._mlp_norm(hidden))))
        return self._final_norm(hidden) if self._convolution else hidden


class _Attention:
    def __init__(self, weights: Weights, name: str) -> None:
        self._qkv = weights.linear(*(f"{name}.linear_{part}" for part in "qkv"))
        self._position, self._out = (weights.linear(f"{name}.linear_{part}") for part in ("pos", "out"))
        self._key_bias, self._position_bias = (weights.put(f"{name}.pos_bias_{n}")[:, None] for n in "uv")

    def __call__(self, hidden: Tensor, positions: Tensor, padding: Tensor) -> Tensor:
        (rows, time, _), (heads, _, head_dim) = hidden.shape, self._key_bias.shape
        queries, keys, values = self._qkv(hidden).view(rows, time, 3, heads, -1).permute(2, 0, 3, 1, 4)
        positions = self._position(positions).view(-1, heads, head_dim).permute(1, 2, 0)
        scores = (queries + self._position_bias) * head_dim**-0.5 @ positions
        if scores.shape[3] > time:  # Each query's distances begin one column before those of the last.
            scores = scores.flatten(2)[..., time - 1 :].unfold(2, time, 2 * time - 2)
        scores = scores.masked_fill(padding[:, None, None], -torch.inf)
        attended = scaled_dot_product_attention(queries + self._key_bias, keys, values, scores)
        return self._out(attended.transpose(1, 2).flatten(2))


class _ConvolutionModule:
    def __init__(self, weights: Weights, name: str) -> None:
        pointwise = (weights.pair(f"{name}.pointwise_conv{n}") for n in (1, 2))
        self._in, self._out = (linear(weight[..., 0], bias, weights.placement) for weight, bias in pointwise)
        self._weight, self._bias = map(weights.placement.put, weights.pair(f"{name}.depthwise_conv"))
        self._norm = load_layer_norm(weights, f"{name}.norm")

    def __call__(self, hidden: Tensor, padding: Tensor) -> Tensor:
        gated = glu(self._in(hidden)).masked_fill(padding[..., None], 0)
        mixed = conv1d(gated.mT, self._weight, self._bias, padding="same", groups=gated.shape[2])
        return self._out(silu(self._norm(mixed.mT)))
