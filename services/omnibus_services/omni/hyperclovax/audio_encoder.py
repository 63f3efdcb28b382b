"""A recording enters the prompt twice: as CosyVoice2's units, and as a Qwen2-Audio encoder's vectors."""

from collections.abc import Generator
from functools import partial
from typing import Any

import torch
import transformers
from torch import Tensor
from torch.nn.functional import conv1d, gelu, layer_norm, scaled_dot_product_attention

from omnibus.encoders import Samples
from omnibus_services.engine.loading.weights import Weights
from omnibus_services.engine.transformer import rotary_frequencies
from omnibus_services.runtime.jobs import Call

RATE, _HOP = 16_000, 160
TOKENS_A_SECOND = 50  # of both kinds together
SHORTEST = RATE // 10  # samples. A shorter rest at the end of a recording is left out.
_VECTOR_PIECE, _UNIT_PIECE = 30 * RATE, 80 * RATE
_HEAD_DIM = 64


class Hearing:
    def __init__(self, config: dict[str, Any], weights: Weights) -> None:
        sizes = transformers.Qwen2AudioEncoderConfig(**config["audio_config"], attn_implementation="sdpa")
        self._placement = weights.placement
        self._extractor = transformers.WhisperFeatureExtractor(feature_size=sizes.num_mel_bins)
        self._encoder = weights.network("model.audio_model", partial(transformers.Qwen2AudioEncoder, sizes))
        self._widen, self._project = (weights.linear(f"model.audio_projector.fc{n}") for n in (1, 2))
        self._tokenizer = _Tokenizer(weights)

    def lengths(self, samples: Samples) -> tuple[int, int]:
        """How many units, and how many vectors."""
        units = sum(_halved(_halved(len(piece) // _HOP)) for piece in _pieces(samples, _UNIT_PIECE))
        return units, sum(_positions(piece) // 2 for piece in _pieces(samples, _VECTOR_PIECE))

    def encode(self, samples: Samples) -> Generator[Call, Any, tuple[list[int], Tensor]]:
        units, vectors = [], []
        for piece in _pieces(samples, _UNIT_PIECE):
            units += yield Call(self._units, piece)
        for piece in _pieces(samples, _VECTOR_PIECE):
            vectors.append((yield Call(self._vectors, piece)))
        return units, torch.cat(vectors)

    @torch.inference_mode()
    def _units(self, samples: Samples) -> list[int]:
        return self._tokenizer(self._mel(samples, padding="longest", truncation=False))

    @torch.inference_mode()
    def _vectors(self, samples: Samples) -> Tensor:
        mel, positions = self._mel(samples), _positions(samples)
        padding = mel.new_zeros(1, 1, 1, mel.shape[-1] // 2)
        padding[..., positions:] = -torch.inf  # its docstring calls this mask unused, but it is used
        hidden = self._encoder(mel, padding).last_hidden_state[0, : positions // 2]
        return self._project(gelu(self._widen(hidden)))

    def _mel(self, samples: Samples, **settings: Any) -> Tensor:
        features = self._extractor(samples, sampling_rate=RATE, return_tensors="pt", **settings)
        return self._placement.put(features.input_features)


class _Tokenizer:
    def __init__(self, weights: Weights) -> None:
        name = "model.discrete_audio_model"
        self._convolutions = [_pair(weights, f"{name}.encoder.conv{n}") for n in (1, 2)]
        self._blocks: list[_Block] = []
        while f"{(block := f'{name}.encoder.blocks.{len(self._blocks)}')}.attn_ln.weight" in weights:
            self._blocks.append(_Block(weights, block))
        self._digits = weights.linear(f"{name}.quantizer._codebook.project_down")

    def __call__(self, hidden: Tensor) -> list[int]:
        for weight, bias in self._convolutions:
            hidden = gelu(conv1d(hidden, weight, bias, stride=2, padding=1))
        hidden = hidden[0].T.contiguous()
        angles = torch.arange(len(hidden))[:, None] * rotary_frequencies(10_000, _HEAD_DIM).repeat(2)
        for block in self._blocks:
            hidden = block(hidden, angles.cos().to(hidden), angles.sin().to(hidden))
        digits = (0.999 * self._digits(hidden).float().cpu().tanh()).round().long() + 1
        units: list[int] = (digits @ 3 ** torch.arange(digits.shape[1])).tolist()
        return units


class _Block:
    def __init__(self, weights: Weights, name: str) -> None:
        self._norms = [_pair(weights, f"{name}.{part}_ln") for part in ("attn", "mlp")]
        self._query, self._key, self._value, self._out = (
            weights.linear(f"{name}.attn.{part}") for part in ("query", "key", "value", "out")
        )
        self._memory = weights.put(f"{name}.attn.fsmn_block.weight")
        self._up, self._down = (weights.linear(f"{name}.mlp.{n}") for n in (0, 2))

    def __call__(self, hidden: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        def heads(projected: Tensor) -> Tensor:
            return projected.view(1, len(hidden), -1, _HEAD_DIM).transpose(1, 2)

        def turned(projected: Tensor) -> Tensor:
            first, second = heads(projected).chunk(2, -1)
            return heads(projected) * cos + torch.cat([-second, first], -1) * sin

        normed = layer_norm(hidden, hidden.shape[1:], *self._norms[0], eps=1e-6)
        values = self._value(normed)
        attended = scaled_dot_product_attention(
            turned(self._query(normed)), turned(self._key(normed)), heads(values)
        )
        remembered = conv1d(values.T, self._memory, padding="same", groups=values.shape[1]).T + values
        hidden = hidden + self._out(attended.transpose(1, 2).reshape(hidden.shape)) + remembered
        return hidden + self._down(gelu(self._up(layer_norm(hidden, hidden.shape[1:], *self._norms[1]))))


def _pair(weights: Weights, name: str) -> tuple[Tensor, Tensor]:
    return weights.put(f"{name}.weight"), weights.put(f"{name}.bias")


def _pieces(samples: Samples, size: int) -> list[Samples]:
    return [samples[start : start + size] for start in range(0, len(samples) - SHORTEST + 1, size)]


def _positions(piece: Samples) -> int:
    return _halved(-(-len(piece) // _HOP))


def _halved(length: int) -> int:
    return (length + 1) // 2
