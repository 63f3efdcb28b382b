"""Compares Whisper's encoders with transformers' on random weights."""

from pathlib import Path

import numpy as np
import pytest
import torch
import transformers

from omnibus_services.engine.loading.device import Placement
from omnibus_services.engine.loading.weights import Weights
from omnibus_services.transcriber.whisper.config import ModelConfig
from omnibus_services.transcriber.whisper.encoder import Encoder
from omnibus_services.transcriber.whisper.padding import sample_padding
from omnibus_services.transcriber.whisper.quantized_encoder import QuantizedEncoder
from omnibus_services.transcriber.whisper.spectrogram import LogMelSpectrogram
from omnibus_services.transcriber.window import FRAME_SAMPLES
from tests.support.checkpoints.weights import drawn


@pytest.mark.parametrize(("kind", "tolerance"), [(Encoder, 1e-5), (QuantizedEncoder, 0.03)])
@pytest.mark.parametrize("is_padded", [False, True])
@torch.inference_mode()
def test_the_keys_and_values_match_transformers(kind, tolerance, is_padded):
    sizes = {"vocab_size": 9, "pad_token_id": 0, "d_model": 64, "encoder_layers": 2, "decoder_layers": 3}
    sizes |= {"encoder_attention_heads": 2, "decoder_attention_heads": 4, "encoder_ffn_dim": 96}
    model = drawn(transformers.WhisperModel(transformers.WhisperConfig(**sizes)))
    spectrogram = torch.randn(80, 3000, generator=torch.Generator().manual_seed(0))
    if is_padded:  # Frames are given the position of the one that stands for them, so the sample is exact.
        spectrogram[:, 600:] = -1
        positions, counts = sample_padding(spectrogram.numpy())
        table = model.encoder.embed_positions.weight
        table.copy_(table[positions.repeat(counts)])
    weights = Weights(
        Path("random"), Placement(torch.device("cpu"), torch.float32, False), model.state_dict()
    )
    (encoded,) = model.encoder(spectrogram[None]).last_hidden_state
    for actual, layer in zip(
        kind(weights, ModelConfig(**sizes))(spectrogram), model.decoder.layers, strict=True
    ):
        expected = torch.stack([layer.encoder_attn.k_proj(encoded), layer.encoder_attn.v_proj(encoded)])
        expected = expected.view(2, 1500, 4, 16).transpose(1, 2)
        assert (actual - expected).norm() < tolerance * expected.norm()


@pytest.mark.parametrize("frames", [0, 1, 150, 151, 840, 860, 1500])
def test_a_sample_of_the_padding_keeps_all_the_sound_and_stands_for_the_whole_window(frames):
    noise = np.random.default_rng(0).normal(size=frames * FRAME_SAMPLES).astype(np.float32)
    positions, counts = sample_padding(LogMelSpectrogram(80, torch.device("cpu"))(noise, 1500).numpy())
    stand_ins = positions.repeat(counts)
    assert stand_ins[:frames].tolist() == list(range(frames))
    assert np.abs(stand_ins - np.arange(1500)).max() <= 2
    assert len(positions) == (1500 if frames > 850 else pytest.approx(frames + (1500 - frames) / 5, abs=30))
