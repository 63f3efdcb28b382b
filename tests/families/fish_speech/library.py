"""Runs mlx-audio's model and codec."""

import json
from importlib.metadata import version
from unittest.mock import patch

import mlx.core as mx
import torch

from tests.parity.loading import check_layout, mlx_weights, one_by_one, sample_of


def _codec(folder):
    """Build a codec as mlx-audio's `build_ae` does, at the tiny sizes."""
    from mlx.utils import tree_flatten
    from mlx_audio.codec.models.fish_s1_dac import fish_s1_dac as parts

    def transformer():
        return parts.WindowLimitedTransformer(
            parts.ModelArgs(n_layer=2, n_head=2, dim=128, intermediate_size=384), 128, window_size=128
        )

    quantizer = parts.DownsampleResidualVectorQuantize(
        128, pre_module=transformer(), post_module=transformer()
    )
    codec = parts.DAC(
        4,
        latent_dim=128,
        decoder_dim=64,
        quantizer=quantizer,
        encoder_transformer_layers=[0, 0, 0, 1],
        transformer_general_config=parts.ModelArgs,
    )
    saved = codec.sanitize(
        {name: mx.array(each.numpy()) for name, each in torch.load(folder / "codec.pth").items()}
    )
    derived = (".conv.conv.weight", ".conv.conv.bias", "freqs_cis")
    check_layout(
        {name: each for name, each in tree_flatten(codec.parameters()) if not name.endswith(derived)}, saved
    )
    return codec.load_weights(list(saved.items()), strict=False)


def speaker(folder):
    from mlx_audio.codec.models.fish_s1_dac.fish_s1_dac import DAC
    from mlx_audio.tts.models.fish_qwen3_omni import fish_speech

    model = fish_speech.Model(
        fish_speech.ModelConfig.from_dict(json.loads((folder / "config.json").read_text()))
    )
    model.load_weights(mlx_weights(model, folder / "model.safetensors"))
    with patch.object(DAC, "from_pretrained", lambda _: _codec(folder)):
        model.post_load_hook(model, folder)
    fish_speech.RAS_HIGH_TEMP = 0

    def speak(request):
        reference = (
            {"ref_audio": mx.array(sample_of(request)), "ref_text": request["ref_text"]}
            if "ref_audio" in request
            else {}
        )
        return next(
            model.generate(request["input"], max_tokens=request["max_new_tokens"], temperature=0, **reference)
        ).audio

    return one_by_one(speak), f"mlx-audio {version('mlx-audio')}"
