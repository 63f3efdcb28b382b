"""Runs inclusionAI/Ming-omni-tts at 200a156, which must be on PYTHONPATH.

It needs transformers 4.57.3, diffusers 0.35.2, x_transformers, torchaudio, onnxruntime and loguru.
"""

import json
from unittest.mock import patch

import torch
from safetensors.torch import load_file
from torch.nn.functional import pad

from tests.parity.loading import do_without, one_by_one, plain_torchaudio, sample_of


def without_masks(backbone):
    """The reference passes a mask of only the newest position, which only an older transformers ignores."""
    backbone.register_forward_pre_hook(
        lambda _, given, named: (given, named | {"attention_mask": None}), with_kwargs=True
    )


def caption_of(request, front_end):
    """A JSON object goes through the front end's template."""
    if not (text := request.get("instructions")) or not text.startswith("{"):
        return text
    return json.dumps(front_end.create_instruction(None, json.loads(text)), ensure_ascii=False)


def fix_reference_noise():
    """Sample a clip's latents with the noise that we use."""
    from diffusers.models.autoencoders import autoencoder_oobleck

    randn = torch.randn
    autoencoder_oobleck.randn_tensor = lambda shape, **_: randn(
        shape, generator=torch.Generator().manual_seed(0)
    )


def speaker(folder):
    plain_torchaudio()
    do_without("flash_attn", "torchtune")
    from configuration_bailingmm import BailingMMConfig
    from cookbooks.test import MingAudio
    from modeling_bailingmm import BailingMMNativeForConditionalGeneration as Model
    from spkemb_extractor import SpkembExtractor
    from torchaudio.functional import resample
    from transformers import DynamicCache, PreTrainedModel, PreTrainedTokenizerFast

    config = json.loads((folder / "config.json").read_text())
    if config["model_type"] != "dense":
        config["llm_config"]["_attn_implementation"] = "sdpa"
        DynamicCache.get_usable_length = lambda cache, _, layer=0: cache.get_seq_length(
            layer
        )  # This is its old name.
    with patch.object(PreTrainedModel, "post_init"):  # That method only initialises weights.
        model = Model(BailingMMConfig(**config)).eval()
    saved = load_file(folder / "model.safetensors")
    model.load_state_dict({"model.lm_head.weight": saved.get("model.model.embed_tokens.weight")} | saved)
    model.tokenizer = PreTrainedTokenizerFast(tokenizer_file=str(folder / "tokenizer.json"))
    without_masks(model.model)
    vector_of, randn = SpkembExtractor(str(folder / "campplus.onnx")), torch.randn
    fix_reference_noise()

    def speak(request):
        voice = {
            "spk_emb": [torch.tensor([request.get("speaker_embedding", [0.0] * 192)])],
            "use_zero_spk_emb": "speaker_embedding" not in request,
        }
        if "ref_audio" in request:
            sound = torch.from_numpy(sample_of(request))[None]
            voice = {
                "spk_emb": [vector_of(resample(sound, 44_100, 16_000))],
                "prompt_text": request.get("ref_text"),
            }
            voice["prompt_waveform"] = pad(sound, (0, -sound.shape[1] % 14_112))
        rng = torch.Generator().manual_seed(request["seed"])
        settings = {
            "instruction": caption_of(request, MingAudio),
            "max_decode_steps": request["max_new_tokens"] // 4,
        } | request.get("extra_params", {})
        with patch.object(torch, "randn", lambda *shape, **_: randn(shape, generator=rng)):
            task = "Please generate speech based on the following description.\n"
            patches = [latents for latents, _ in model.sample(task, request["input"], **voice, **settings)]
        return model.audio.decode(torch.cat(patches, 1))[0]

    return one_by_one(speak), "inclusionAI/Ming-omni-tts"
