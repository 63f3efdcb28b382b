"""Runs mistral-common's prompt and mlx-audio's model, with vLLM-Omni's codec."""

import importlib.util
import json
import sys
from importlib.metadata import distribution, version
from types import SimpleNamespace
from unittest.mock import patch

import mlx.core as mx
import numpy as np
import torch
from safetensors.torch import load_file

from tests.parity.loading import do_without, mlx_weights, one_by_one


def _codec(folder, params):
    do_without("vllm", "vllm_omni")
    # Each is imported from its file, since the package around them needs vLLM and a GPU.
    for part in ("generation", "tokenizer"):
        name = f"vllm_omni.model_executor.models.voxtral_tts.voxtral_tts_audio_{part}"
        spec = importlib.util.spec_from_file_location(
            name, distribution("vllm-omni").locate_file(name.replace(".", "/") + ".py")
        )
        sys.modules[name] = module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
    audio = params["multimodal"]["audio_model_args"]
    audio = audio | {"acoustic_transformer_args": {"input_dim": params["dim"]}}
    sizes = {"codec_args": params["multimodal"]["audio_tokenizer_args"], "audio_model_args": audio}
    config = SimpleNamespace(audio_config=sizes, text_config=SimpleNamespace(hidden_size=params["dim"]))
    codec = module.VoxtralTTSAudioTokenizer(
        vllm_config=SimpleNamespace(model_config=SimpleNamespace(hf_config=config))
    )
    del codec.input_proj, codec.encoder_blocks, codec.audio_token_embedding
    saved = load_file(folder / "consolidated.safetensors").items()
    codec.load_state_dict(
        {name.partition(".")[2]: each for name, each in saved if name.startswith("audio_tokenizer.")}
    )
    return lambda codes: mx.array(codec.decode(torch.tensor(np.array(codes)).long().mT - 2)[0].numpy())


def speaker(folder):
    from mlx_audio.tts.models.voxtral_tts.voxtral_tts import Model, ModelConfig

    params = json.loads((folder / "params.json").read_text())
    model = Model(ModelConfig.from_dict(params))
    model.audio_tokenizer = SimpleNamespace(decode=_codec(folder, params))
    weights = mlx_weights(model, folder / "consolidated.safetensors")
    model.load_weights([(name, each) for name, each in weights if not name.startswith("audio_tokenizer.")])
    Model.post_load_hook(model, folder)
    model._voice_embeddings = {
        path.stem: mx.array(torch.load(path).float().numpy()) for path in folder.glob("voice_embedding/*")
    }

    def speak(request):
        rng = torch.Generator().manual_seed(request["seed"])
        model.acoustic_transformer.args.cfg_alpha = request.get("extra_params", {}).get("cfg_alpha", 1.2)
        with patch.object(
            mx.random, "normal", lambda shape: mx.array(torch.randn(shape, generator=rng).numpy())
        ):
            return next(
                model.generate(
                    request["input"], request["voice"].lower(), max_tokens=request["max_new_tokens"]
                )
            ).audio

    return one_by_one(speak), ", ".join(
        f"{name} {version(name)}" for name in ("mlx-audio", "mistral-common", "vllm-omni")
    )
