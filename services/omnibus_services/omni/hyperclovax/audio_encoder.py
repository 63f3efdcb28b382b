"""Encodes a recording for the prompt in two ways: as CosyVoice2 units, and as Qwen2-Audio embeddings."""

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

SAMPLE_RATE, _HOP_LENGTH = 16_000, 160
TOKENS_PER_SECOND = 50  # This counts units and embeddings together.
MIN_SAMPLES = SAMPLE_RATE // 10  # A shorter remainder at the end of a recording is dropped.
_EMBEDDING_CHUNK, _UNIT_CHUNK = 30 * SAMPLE_RATE, 80 * SAMPLE_RATE
_HEAD_DIM = 64


class AudioEncoder:
    def __init__(self, config: dict[str, Any], weights: Weights) -> None:
        encoder_config = transformers.Qwen2AudioEncoderConfig(
            **config["audio_config"], attn_implementation="sdpa"
        )
        self._placement = weights.placement
        self._extractor = transformers.WhisperFeatureExtractor(feature_size=encoder_config.num_mel_bins)
        self._encoder = weights.network(
            "model.audio_model", partial(transformers.Qwen2AudioEncoder, encoder_config)
        )
        self._fc1, self._fc2 = (weights.linear(f"model.audio_projector.fc{n}") for n in (1, 2))
        self._tokenizer = _S3Tokenizer(weights)

    def token_counts(self, samples: Samples) -> tuple[int, int]:
        """Return the number of units and the number of embeddings."""
        units = sum(
            _downsampled_length(_downsampled_length(len(chunk) // _HOP_LENGTH))
            for chunk in _split_chunks(samples, _UNIT_CHUNK)
        )
        return units, sum(_num_positions(chunk) // 2 for chunk in _split_chunks(samples, _EMBEDDING_CHUNK))

    def encode(self, samples: Samples) -> Generator[Call, Any, tuple[list[int], Tensor]]:
        units, embeddings = [], []
        for chunk in _split_chunks(samples, _UNIT_CHUNK):
            units += yield Call(self._tokenize, chunk)
        for chunk in _split_chunks(samples, _EMBEDDING_CHUNK):
            embeddings.append((yield Call(self._embed, chunk)))
        return units, torch.cat(embeddings)

    @torch.inference_mode()
    def _tokenize(self, samples: Samples) -> list[int]:
        return self._tokenizer(self._mel(samples, padding="longest", truncation=False))

    @torch.inference_mode()
    def _embed(self, samples: Samples) -> Tensor:
        mel, positions = self._mel(samples), _num_positions(samples)
        padding = mel.new_zeros(1, 1, 1, mel.shape[-1] // 2)
        # transformers documents this mask as unused, but the encoder does use it.
        padding[..., positions:] = -torch.inf
        hidden = self._encoder(mel, padding).last_hidden_state[0, : positions // 2]
        return self._fc2(gelu(self._fc1(hidden)))

    def _mel(self, samples: Samples, **settings: Any) -> Tensor:
        features = self._extractor(samples, sampling_rate=SAMPLE_RATE, return_tensors="pt", **settings)
        return self._placement.put(features.input_features)


class _S3Tokenizer:
    def __init__(self, weights: Weights) -> None:
        name = "model.discrete_audio_model"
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
        self._norms = [_weight_and_bias(weights, f"{name}.{part}_ln") for part in ("attn", "mlp")]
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

        normed = layer_norm(hidden, hidden.shape[1:], *self._norms[0], eps=1e-6)
        values = self._value(normed)
        attended = scaled_dot_product_attention(
            apply_rotary(self._query(normed)), apply_rotary(self._key(normed)), split_heads(values)
        )
        memory = conv1d(values.T, self._fsmn_weight, padding="same", groups=values.shape[1]).T + values
        hidden = hidden + self._out(attended.transpose(1, 2).reshape(hidden.shape)) + memory
        return hidden + self._down(gelu(self._up(layer_norm(hidden, hidden.shape[1:], *self._norms[1]))))


def _weight_and_bias(weights: Weights, name: str) -> tuple[Tensor, Tensor]:
    return weights.put(f"{name}.weight"), weights.put(f"{name}.bias")


def _split_chunks(samples: Samples, size: int) -> list[Samples]:
    return [samples[start : start + size] for start in range(0, len(samples) - MIN_SAMPLES + 1, size)]


def _num_positions(chunk: Samples) -> int:
    return _downsampled_length(-(-len(chunk) // _HOP_LENGTH))


def _downsampled_length(length: int) -> int:
    return (length + 1) // 2
