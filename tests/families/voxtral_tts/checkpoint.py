"""Voxtral TTS checkpoints with random weights, in Mistral's layout."""

import base64
import json

import torch

from tests.support.checkpoints import layouts
from tests.support.checkpoints.layouts import (
    backbone,
    drawn,
    meta_llama_layers,
    normed,
    scale,
    sizes_of,
    tensors,
)

VOICES = {"casual_female": 5, "fr_male": 7}  # Each voice takes this many positions of the prompt.
_TAGS = {
    0: "<unk>",
    1: "<s>",
    2: "</s>",
    3: "[INST]",
    4: "[/INST]",
    11: "<pad>",
    24: "[AUDIO]",
    25: "[BEGIN_AUDIO]",
}
_TAGS |= dict(
    enumerate(
        ("[AVAILABLE_TOOLS]", "[/AVAILABLE_TOOLS]", "[TOOL_RESULTS]", "[/TOOL_RESULTS]", "[TOOL_CALLS]"), 5
    )
)
_TAGS |= dict(
    enumerate(
        ("[PREFIX]", "[MIDDLE]", "[SUFFIX]", "[SYSTEM_PROMPT]", "[/SYSTEM_PROMPT]", "[TOOL_CONTENT]"), 14
    )
)
_TAGS |= {34: "[TRANSCRIBE]", 35: "[REPEAT_AUDIO_TEXT]", 36: "[NEXT_AUDIO_TEXT]"}
_KEYS = ("n_layers", "dim", "hidden_dim", "n_heads", "n_kv_heads", "head_dim")


def params_of(size):
    tiny, lm = size == "tiny", backbone("mistral", size, 26, 3072, 9216, 32, 8, 128, vocabulary=131_072)
    sizes = dict(zip(_KEYS, sizes_of(lm), strict=True))
    codebooks = {"semantic_codebook_size": 128 if tiny else 8192, "acoustic_codebook_size": 21}
    codec = dict(zip(_KEYS[1:], (32, 64, 4, 4, 16) if tiny else (1024, 4096, 8, 8, 128), strict=True))
    codec |= {"semantic_dim": 8 if tiny else 256, "acoustic_dim": 6 if tiny else 36, "norm_eps": 0.01}
    codec |= {"sampling_rate": 24_000, "pretransform_patch_size": 240, "attn_sliding_window_size": 16}
    codec |= {"decoder_transformer_lengths_str": "2,2,2,2", "decoder_convs_strides_str": "1,2,2,2"}
    audio = {
        "n_acoustic_codebook": codec["acoustic_dim"],
        "acoustic_transformer_args": sizes | {"n_layers": 3},
    }
    multimodal = {
        "audio_model_args": codebooks | audio,
        "audio_tokenizer_args": codebooks | codec | {"voice": {name: n for n, name in enumerate(VOICES)}},
    }
    return sizes | {
        "vocab_size": lm["vocab_size"],
        "rope_theta": 1e6,
        "norm_eps": 1e-5,
        "multimodal": multimodal,
    }


def shapes_of(params):
    audio, codec = (params["multimodal"][f"audio_{part}_args"] for part in ("model", "tokenizer"))
    width, values, semantic_size = (
        params["dim"],
        audio["n_acoustic_codebook"],
        audio["semantic_codebook_size"],
    )
    shapes = meta_llama_layers("", *(params[key] for key in _KEYS)) | {"norm.weight": (width,)}
    shapes["mm_audio_embeddings.tok_embeddings.weight"] = (params["vocab_size"], width)
    shapes["mm_audio_embeddings.audio_codebook_embeddings.embeddings.weight"] = (
        -(-(semantic_size + 2 + 23 * values) // 128) * 128,
        width,
    )
    flow = meta_llama_layers("", *(audio["acoustic_transformer_args"][key] for key in _KEYS))
    flow |= {
        f"{part}_projection.weight": (width, n)
        for part, n in (("input", values), ("llm", width), ("time", width))
    }
    flow |= {
        "semantic_codebook_output.weight": (semantic_size + 128, width),
        "acoustic_codebook_output.weight": (values, width),
        "norm.weight": (width,),
    }

    width = codec["dim"]
    more = {f"attention.{part}_norm.weight": (codec["n_heads"] * codec["head_dim"],) for part in "qk"}
    more |= {f"{part}_scale": (width,) for part in ("attention", "ffn")}
    decoder = normed("output_proj.conv", 240, width, 7) | normed(
        "decoder_blocks.0.conv", width, codec["semantic_dim"] + values, 3
    )
    for n in range(4):
        decoder |= meta_llama_layers(
            f"decoder_blocks.{2 * n + 1}.", 2, *(codec[key] for key in _KEYS[1:]), more=more
        )
        decoder |= normed(f"decoder_blocks.{2 * n}.conv", width, width, 4) if n else {}
    decoder["quantizer.semantic_codebook.embedding_sum"] = (semantic_size, codec["semantic_dim"])
    decoder["quantizer.semantic_codebook.cluster_usage"] = (semantic_size,)
    for prefix, part in (("acoustic_transformer", flow), ("audio_tokenizer", decoder)):
        shapes |= {f"{prefix}.{name}": shape for name, shape in part.items()}
    return shapes


def _tekken():
    words = [*(bytes([n]) for n in range(256)), b"oo", b" d"]
    encoding = {"num_mel_bins": 128, "hop_length": 160, "window_size": 400}
    return {
        "config": {
            "pattern": r" ?\p{L}+|\s+|.",
            "num_vocab_tokens": len(words),
            "default_vocab_size": 100 + len(words),
            "default_num_special_tokens": 100,
            "version": "v7",
        },
        "vocab": [
            {"rank": n, "token_bytes": base64.b64encode(word).decode(), "token_str": None}
            for n, word in enumerate(words)
        ],
        "special_tokens": [
            {"rank": n, "token_str": _TAGS.get(n, f"<SPECIAL_{n}>"), "is_control": True} for n in range(100)
        ],
        "audio": {
            "sampling_rate": 24_000,
            "frame_rate": 12.5,
            "audio_encoding_config": encoding,
            "voice_num_audio_tokens": VOICES,
        },
    }


def checkpoint(folder, size="tiny", ends=True):
    params = params_of(size)
    weights = scale(
        tensors(shapes_of(params), torch.bfloat16),
        into_the_range_of_sound=(r"output_proj.*original0", 1 / 16),
    )
    weights["acoustic_transformer.semantic_codebook_output.weight"][1] *= 1.25 * ends
    (folder / "voice_embedding").mkdir(parents=True)
    layouts.save_file(weights, folder / "consolidated.safetensors")
    (folder / "params.json").write_text(json.dumps(params))
    (folder / "tekken.json").write_text(json.dumps(_tekken()))
    for voice, length in VOICES.items():
        torch.save(
            drawn(f"embedding of {voice}", (length, params["dim"])).bfloat16(),
            folder / "voice_embedding" / f"{voice}.pt",
        )
    return folder
