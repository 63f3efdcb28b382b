"""Runs mlx-audio's model with transformers' codec, since MLX's codec pads its upsampling differently."""

import json
from importlib.metadata import version
from types import SimpleNamespace

import mlx.core as mx
import numpy as np
import torch
from safetensors.torch import load_file

from tests.families.higgs.library_v2 import codec_of
from tests.parity.loading import mlx_weights, one_by_one, plain_torchaudio, sample_of


def speaker(folder):
    plain_torchaudio()
    from mlx_audio.tts.models.higgs_audio_v3 import Model, ModelConfig
    from mlx_audio.tts.models.higgs_audio_v3.prompt import HiggsAudioV3PromptBuilder
    from transformers import AutoConfig, PreTrainedTokenizerFast

    model = Model(ModelConfig.from_dict(json.loads((folder / "config.json").read_text())))
    model.load_weights(mlx_weights(model, folder / "model.safetensors"))
    model._prompt_builder = HiggsAudioV3PromptBuilder(
        PreTrainedTokenizerFast(tokenizer_file=str(folder / "tokenizer.json"))
    )
    saved = load_file(folder / "model.safetensors").items()
    codec = codec_of(
        AutoConfig.from_pretrained(folder / "codec_config"),
        {name.partition(".model.")[2]: each for name, each in saved if ".model." in name},
    )
    model._codec = SimpleNamespace(
        encode=lambda sound: mx.array(codec.encode(torch.tensor(np.array(sound)).mT).audio_codes.mT.numpy()),
        decode=lambda codes: mx.array(
            codec.decode(torch.tensor(np.array(codes)).T[None].long()).audio_values.numpy()
        ),
    )

    def speak(request):
        reference = (
            {"ref_audio": sample_of(request), "ref_text": request.get("ref_text")}
            if "ref_audio" in request
            else {}
        )
        settings = {
            "max_new_tokens": request["max_new_tokens"] + 7,
            "temperature": 0,
            "fade_in_ms": 0,
            "fade_out_ms": 0,
        }
        return next(model.generate(request["input"], **reference, **settings)).audio

    return one_by_one(speak), f"mlx-audio {version('mlx-audio')}"
