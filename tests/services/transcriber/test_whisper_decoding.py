"""Whisper's decoder on random weights, so that a GPU can be tried without a download."""

from pathlib import Path

import numpy as np
import pytest
import torch
import transformers

from omnibus_services.engine.loading.device import Placement
from omnibus_services.engine.loading.weights import Weights
from omnibus_services.engine.sampling import SamplingParams
from omnibus_services.runtime.jobs import run_inline_for_result
from omnibus_services.transcriber.whisper.config import GenerationConfig, ModelConfig
from omnibus_services.transcriber.whisper.decoding import Hypothesis, WindowDecoder
from tests.support.checkpoints.weights import drawn
from tests.support.hardware import each_device
from tests.support.triton_kernels import kernels_on, with_all_kernels

CHIRP = np.sin(np.arange(16_000, dtype=np.float32) ** 1.2)


def build_decoder(placement, positions=24, **languages):
    sizes = {"vocab_size": 400, "d_model": 32, "max_target_positions": positions, "pad_token_id": 300}
    for part in ("encoder", "decoder"):
        sizes |= {f"{part}_layers": 2, f"{part}_attention_heads": 2, f"{part}_ffn_dim": 64}
    model = drawn(transformers.WhisperModel(transformers.WhisperConfig(**sizes)))
    generation = GenerationConfig(
        eos_token_id=300,
        decoder_start_token_id=301,
        no_timestamps_token_id=305,
        is_multilingual=bool(languages),
        lang_to_id=languages,
    )
    weights = Weights(Path("random"), placement, model.state_dict())
    return WindowDecoder(weights, ModelConfig(**sizes), generation, slots=2)


def decode_tokens(placement, positions=24):
    decoder = build_decoder(placement, positions)
    decoder.encode(1, CHIRP)
    return run_inline_for_result(
        decoder.decode(Hypothesis(1, [301, 305], False, SamplingParams(1.0, seed=0)), positions)
    ).tokens


@each_device
def test_padded_steps_give_the_tokens_of_eager_ones(device, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    eager = decode_tokens(Placement(torch.device("cpu"), torch.float32, graphs=False))
    assert len(set(eager)) > 10
    assert decode_tokens(Placement(torch.device(device), torch.float32, graphs=True)) == eager


@each_device
@pytest.mark.parametrize("graphs", [False, True])
def test_a_span_hears_nothing_of_a_longer_one_before_it(device, graphs):
    decoder = build_decoder(Placement(torch.device(device), torch.float32, graphs), en=302, de=303)
    first, longer, again = decoder.detect_languages(CHIRP, [(0, 20), (10, 400), (0, 20)])
    assert again == first != pytest.approx(longer, abs=1e-3)


@pytest.mark.slow
@each_device
def test_the_kernels_give_the_tokens_of_eager_steps(device, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    eager = decode_tokens(Placement(torch.device("cpu"), torch.float32, graphs=False), positions=10)
    with kernels_on(device):
        placement = with_all_kernels(Placement(torch.device(device), torch.float32, graphs=True))
        assert decode_tokens(placement, positions=10) == eager
    assert len(set(eager)) > 2
