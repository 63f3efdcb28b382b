"""Implements the codec's encoder, built from XCodec's modules, since transformers' own class needs
torchaudio.
"""

from collections.abc import Generator
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn.functional import pad
from transformers import HiggsAudioV2TokenizerConfig, XcodecModel

from omnibus.encoders import Samples
from omnibus_services.engine.layers.features import resample
from omnibus_services.engine.layers.linear import Linear
from omnibus_services.engine.loading.weights import Weights
from omnibus_services.runtime.jobs import Call
from omnibus_services.voices.voice import ReferenceEncoder


class HiggsReferenceEncoder(ReferenceEncoder):
    sample_rate = 24_000

    def __init__(self, model: str, weights: Weights, num_codebooks: int) -> None:
        def build() -> Any:
            network = XcodecModel(_infer_config(weights))
            del (
                network.acoustic_decoder,
                network.decoder_semantic,
                network.fc1,
                network.fc2,
                network.quantizer,
            )
            return network

        self.model = model
        self._device = weights.placement.device
        self._network = weights.network("", build)
        # Only training uses these.
        weights.skip("decoder_semantic.", "fc1.", "semantic_model.masked_spec_embed")
        self._codebooks = [_load_codebook(weights, f"quantizer.quantizers.{n}") for n in range(num_codebooks)]
        # The rest is for training, or for codebooks that the model does not use.
        weights.skip("quantizer.")

    def encode(self, samples: Samples, mode: str) -> Generator[Call, Any, Any]:
        return (yield Call(self._encode_frames, samples))

    @torch.inference_mode()
    def _encode_frames(self, samples: Samples) -> NDArray[Any]:
        network, config = self._network, self._network.config
        resampled = resample(samples, config.sample_rate, config.semantic_sample_rate)
        audio, semantic_audio = (
            torch.from_numpy(array).to(self._device)[None] for array in (samples, resampled)
        )
        layers = network.semantic_model(
            pad(semantic_audio, (160, 160)), output_hidden_states=True
        ).hidden_states
        semantic = network.encoder_semantic(
            torch.stack(layers).mean(0)[:, :: config.semantic_downsample_factor].mT
        )
        if (acoustic := network.acoustic_encoder(audio[None])).shape[2] != semantic.shape[2]:
            acoustic = network.acoustic_encoder(pad(audio[None], (network.pad, network.pad)))
        length = min(acoustic.shape[2], semantic.shape[2])
        residual = network.fc(torch.cat([acoustic[..., :length], semantic[..., :length]], 1).mT)[0]
        codes = []
        for in_proj, centroids, out_proj in self._codebooks:
            codes.append(torch.cdist(in_proj(residual), centroids).argmin(1))
            residual = residual - out_proj(centroids[codes[-1]])
        return np.asarray(torch.stack(codes, 1).cpu())


def _load_codebook(weights: Weights, name: str) -> tuple[Linear, torch.Tensor, Linear]:
    return (
        weights.linear(f"{name}.project_in"),
        weights.put(f"{name}.codebook.embed"),
        weights.linear(f"{name}.project_out"),
    )


def _infer_config(weights: Weights) -> Any:
    def size(name: str, axis: int = 0) -> int:
        return weights.take(f"{name}.weight").shape[axis]

    blocks = range(weights.count("acoustic_encoder.block"))
    width = size("semantic_model.encoder.layer_norm")
    channels = size("semantic_model.feature_projection.layer_norm")
    return HiggsAudioV2TokenizerConfig(
        acoustic_model_config={
            "model_type": "dac",
            "encoder_hidden_size": size("acoustic_encoder.conv1"),
            "downsampling_ratios": [size(f"acoustic_encoder.block.{n}.conv1", 2) // 2 for n in blocks],
            "hidden_size": size("fc2"),
        },
        semantic_model_config={
            "model_type": "hubert",
            "hidden_size": width,
            "num_hidden_layers": weights.count("semantic_model.encoder.layers"),
            "num_attention_heads": width // 64,
            "intermediate_size": size("semantic_model.encoder.layers.0.feed_forward.intermediate_dense"),
            "conv_dim": [channels] * 7,
        },
    )
