"""Encodes a recording for the prompt in two ways: as S3 tokens (units), and as Qwen2-Audio embeddings."""

from collections.abc import Generator
from functools import partial
from typing import Any

import torch
import transformers
from torch import Tensor
from torch.nn.functional import gelu

from omnibus.encoders import Samples
from omnibus_services.engine.layers.s3_tokenizer import S3Tokenizer
from omnibus_services.engine.loading.weights import Weights
from omnibus_services.runtime.jobs import Call

SAMPLE_RATE, _HOP_LENGTH = 16_000, 160
TOKENS_PER_SECOND = 50  # This counts units and embeddings together.
MIN_SAMPLES = SAMPLE_RATE // 10  # A shorter remainder at the end of a recording is dropped.
_EMBEDDING_CHUNK, _UNIT_CHUNK = 30 * SAMPLE_RATE, 80 * SAMPLE_RATE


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
        self._tokenizer = S3Tokenizer(weights, "model.discrete_audio_model")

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


def _split_chunks(samples: Samples, size: int) -> list[Samples]:
    return [samples[start : start + size] for start in range(0, len(samples) - MIN_SAMPLES + 1, size)]


def _num_positions(chunk: Samples) -> int:
    return _downsampled_length(-(-len(chunk) // _HOP_LENGTH))


def _downsampled_length(length: int) -> int:
    return (length + 1) // 2
