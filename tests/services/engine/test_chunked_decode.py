import numpy as np
import pytest
import torch
from diffusers import AutoencoderOobleck

from omnibus_services.audio_diffusion.stable_audio.network import decoder_layers
from omnibus_services.engine.codec.chunked_decode import decode_chunk
from tests.support.checkpoints.tiny_diffusion import drawn, generator

LATENTS = torch.randn(1, 4, 60, generator=generator(0), dtype=torch.float64)


def build_decoder(strides):
    widths = {"encoder_hidden_size": 8, "decoder_channels": 4, "decoder_input_channels": 4}
    vae = AutoencoderOobleck(downsampling_ratios=strides, channel_multiples=[1] * len(strides), **widths)
    module = drawn(vae).decoder.double().requires_grad_(False)
    return module(LATENTS), decoder_layers(module)


@pytest.mark.parametrize("strides", [[2, 4, 4, 8, 8], [3, 5], [2]])
def test_any_chunk_equals_that_part_of_the_whole(strides):
    whole, layers = build_decoder(strides)
    length = whole.shape[-1]
    anywhere = np.sort(np.random.default_rng(0).integers(0, length, (25, 2))) + np.array([0, 1])
    for start, stop in [(0, 1), (0, length), (length - 1, length), *anywhere.tolist()]:
        chunk = decode_chunk(layers, LATENTS, start, stop)
        torch.testing.assert_close(chunk, whole[..., start:stop], atol=1e-12, rtol=0)


def test_a_chunk_with_too_little_context_differs():
    whole, layers = build_decoder([2, 4])
    layers[2].left_context = layers[2].right_context = layers[2].right_context // 3
    assert (decode_chunk(layers, LATENTS, 200, 240) - whole[..., 200:240]).abs().max() > 1e-6
