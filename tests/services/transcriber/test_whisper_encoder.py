"""Compares Whisper's encoders with transformers' on random weights."""

from pathlib import Path

import pytest
import torch
import transformers

from omnibus_services.engine.loading.device import Placement
from omnibus_services.engine.loading.weights import Weights
from omnibus_services.transcriber.whisper.config import ModelConfig
from omnibus_services.transcriber.whisper.encoder import Encoder
from omnibus_services.transcriber.whisper.quantized_encoder import QuantizedEncoder
from tests.support.checkpoints.weights import drawn


@pytest.mark.parametrize(("kind", "tolerance"), [(Encoder, 1e-5), (QuantizedEncoder, 0.03)])
@torch.inference_mode()
def test_the_keys_and_values_match_transformers(kind, tolerance):
    sizes = {"vocab_size": 9, "pad_token_id": 0, "d_model": 64, "encoder_layers": 2, "decoder_layers": 3}
    sizes |= {"encoder_attention_heads": 2, "decoder_attention_heads": 4, "encoder_ffn_dim": 96}
    model = drawn(transformers.WhisperModel(transformers.WhisperConfig(**sizes)))
    spectrogram = torch.randn(80, 3000, generator=torch.Generator().manual_seed(0))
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
