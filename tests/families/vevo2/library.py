"""Runs the `Vevo2InferencePipeline` of open-mmlab/Amphion (commit 26f6883), which must be on PYTHONPATH.

It needs transformers 4.57, openai-whisper, librosa, torchaudio, einops, json5 and six.
"""

import json
import re
from functools import partial
from unittest.mock import patch

import torch
from safetensors.torch import load_file

from tests.parity.loading import check_layout, do_without, one_by_one, plain_torchaudio

LM = "contentstyle_modeling/posttrained"
TOKENIZER = "tokenizer/contentstyle_fvq16384_12.5hz"
FLOW = "acoustic_modeling/fm_emilia101k_singnet7k_repa"
# These turn transformers' names of Whisper's tensors into OpenAI's.
WHISPER_KEYS = {
    r"model\.encoder\.": "",
    r"^layers": "blocks",
    r"^layer_norm": "ln_post",
    r"embed_positions\.weight": "positional_embedding",
    "self_attn_layer_norm": "attn_ln",
    "final_layer_norm": "mlp_ln",
    "self_attn": "attn",
    "q_proj": "query",
    "k_proj": "key",
    "v_proj": "value",
    "out_proj": "out",
    "fc1": "mlp.0",
    "fc2": "mlp.2",
}


def _whisper(folder):
    from whisper.model import AudioEncoder

    config, tensors = (
        json.loads((folder / "config.json").read_text()),
        load_file(folder / "model.safetensors"),
    )
    encoder = AudioEncoder(
        80, 1500, *map(config.get, ("d_model", "encoder_attention_heads", "encoder_layers"))
    )
    for old, new in WHISPER_KEYS.items():
        tensors = {re.sub(old, new, name): tensor for name, tensor in tensors.items()}
    encoder.load_state_dict(tensors)
    encoder.embed_audio = encoder.forward
    return encoder


def speaker(folder):
    plain_torchaudio()
    do_without("IPython", "torchvision", "pyworld", "evaluation", "ruamel", "ruamel_yaml")
    from models.svc.vevo2 import vevo2_utils as amphion

    def load_config(path, load=amphion.load_config):
        config = load(path)
        if path.parent == folder / FLOW:
            config.model.coco.whisper_stats_path = str(folder / FLOW / "whisper_stats.pt")
        return config

    def load_strictly(build, config, path, device):
        network = build(config, device, **({"loading_decoder": True} if path == folder / TOKENIZER else {}))
        network.load_state_dict(load_file(path / "model.safetensors"))
        return network

    amphion.load_config, amphion.load_checkpoint = load_config, load_strictly
    amphion.whisper.load_model = lambda *_: _whisper(folder / "whisper-medium")
    pipeline = amphion.Vevo2InferencePipeline(
        content_style_tokenizer_ckpt_path=folder / TOKENIZER,
        fmt_cfg_path=folder / FLOW / "config.json",
        fmt_ckpt_path=folder / FLOW,
        vocoder_cfg_path=folder / "vocoder/config.json",
        vocoder_ckpt_path=folder / "vocoder",
        device="cpu",
    )
    # The language model is added afterwards, or the pipeline would load the prosody tokenizer too.
    pipeline.ar_model = lm = amphion.build_ar_model(folder / LM, "cpu").float()
    pipeline.ar_tokenizer = amphion.AutoTokenizer.from_pretrained(folder / LM, eos_token="<|im_end|>")
    check_layout(dict(lm.named_parameters()), load_file(folder / LM / "model.safetensors"))

    def generate(request, real=lm.generate, **arguments):
        """Make the pipeline's own limit and sampling follow the request, and seed the flow's noise."""
        tags = pipeline.ar_tokenizer.convert_tokens_to_ids(["<|content_style_end|>"])
        start, limit = arguments["input_ids"].shape[1], request["max_new_tokens"]
        stop = [
            lambda ids, *_, **__: torch.isin(ids[:, start:], torch.tensor(tags), invert=True).sum(1) >= limit
        ]
        if request.get("extra_params", {}).get("temperature") == 0:
            arguments["top_k"] = 1
        tokens = real(**arguments, stopping_criteria=stop)
        torch.manual_seed(request.get("seed", 0))
        return tokens

    def speak(request):
        style = {"style_ref_wav_path": request["ref_audio"], "style_ref_wav_text": request.get("ref_text")}
        with patch.object(lm, "generate", partial(generate, request)):
            audio = pipeline.inference_ar_and_fm(
                target_text=request["input"],
                timbre_ref_wav_path=request["ref_audio"],
                use_prosody_code=False,
                **({} if request.get("x_vector_only_mode") else style),
            )
        return audio[0, audio.shape[1] % 1920 :]  # Omnibus drops what completes the reference's last code.

    return one_by_one(speak), "open-mmlab/Amphion"
