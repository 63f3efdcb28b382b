"""Implements the S3 tokenizer, which turns speech at 16 kHz into 25 tokens a second."""

from pathlib import Path

import numpy as np
import torch
import transformers
from torch import Tensor
from torch.nn.functional import conv1d, gelu, scaled_dot_product_attention

from omnibus.encoders import Samples
from omnibus_services.engine.layers.norm import load_layer_norm
from omnibus_services.engine.loading.onnx_session import OnnxEncoder
from omnibus_services.engine.loading.weights import Weights
from omnibus_services.engine.transformer import rotary_frequencies

_RATE, _HEAD_DIM = 16_000, 64


class OnnxS3Tokenizer:
    """This form is an ONNX file, and runs on the CPU."""

    def __init__(self, file: Path) -> None:
        self._network = OnnxEncoder(file)
        self._extractor = transformers.WhisperFeatureExtractor(feature_size=128)

    def __call__(self, speech: Samples) -> Tensor:
        mels = self._extractor(
            speech, sampling_rate=_RATE, padding="longest", return_tensors="np"
        ).input_features
        return torch.from_numpy(self._network(mels, np.array([mels.shape[2]], np.int32))).long()


class S3Tokenizer:
    """This form has its weights in a checkpoint, and takes the log-mel spectrogram."""

    def __init__(self, weights: Weights, name: str) -> None:
        self._convolutions = [_weight_and_bias(weights, f"{name}.encoder.conv{n}") for n in (1, 2)]
        self._blocks: list[_FSMNBlock] = []
        while f"{(block := f'{name}.encoder.blocks.{len(self._blocks)}')}.attn_ln.weight" in weights:
            self._blocks.append(_FSMNBlock(weights, block))
        self._fsq_proj = weights.linear(f"{name}.quantizer._codebook.project_down")

    def __call__(self, hidden: Tensor) -> list[int]:
        for weight, bias in self._convolutions:
            hidden = gelu(conv1d(hidden, weight, bias, stride=2, padding=1))
        hidden = hidden[0].T.contiguous()
        angles = torch.arange(len(hidden))[:, None] * rotary_frequencies(10_000, _HEAD_DIM).repeat(2)
        for block in self._blocks:
            hidden = block(hidden, angles.cos().to(hidden), angles.sin().to(hidden))
        digits = (0.999 * self._fsq_proj(hidden).float().cpu().tanh()).round().long() + 1
        units: list[int] = (digits @ 3 ** torch.arange(digits.shape[1])).tolist()
        return units


class _FSMNBlock:
    def __init__(self, weights: Weights, name: str) -> None:
        self._attention_norm = load_layer_norm(weights, f"{name}.attn_ln", 1e-6)
        self._mlp_norm = load_layer_norm(weights, f"{name}.mlp_ln")
        self._query, self._key, self._value, self._out = (
            weights.linear(f"{name}.attn.{part}") for part in ("query", "key", "value", "out")
        )
        self._fsmn_weight = weights.put(f"{name}.attn.fsmn_block.weight")
        self._up, self._down = (weights.linear(f"{name}.mlp.{n}") for n in (0, 2))

    def __call__(self, hidden: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        def split_heads(projected: Tensor) -> Tensor:
            return projected.view(1, len(hidden), -1, _HEAD_DIM).transpose(1, 2)

        def apply_rotary(projected: Tensor) -> Tensor:
            first, second = split_heads(projected).chunk(2, -1)
            return split_heads(projected) * cos + torch.cat([-second, first], -1) * sin

        normed = self._attention_norm(hidden)
        values = self._value(normed)
        attended = scaled_dot_product_attention(
            apply_rotary(self._query(normed)), apply_rotary(self._key(normed)), split_heads(values)
        )
        memory = conv1d(values.T, self._fsmn_weight, padding="same", groups=values.shape[1]).T + values
        hidden = hidden + self._out(attended.transpose(1, 2).reshape(hidden.shape)) + memory
        return hidden + self._down(gelu(self._up(self._mlp_norm(hidden))))


def _weight_and_bias(weights: Weights, name: str) -> tuple[Tensor, Tensor]:
    return weights.put(f"{name}.weight"), weights.put(f"{name}.bias")
