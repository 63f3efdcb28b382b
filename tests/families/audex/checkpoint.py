"""Audex checkpoints with random weights. The LM's widths are those of a 2B model, and are not confirmed."""

import json
import math

import torch
from transformers import XcodecConfig, XcodecModel

from tests.support.checkpoints.layouts import backbone, linear, qwen, save, save_tokenizer, scale, tensors

LM, FULL, DECODER = "checkpoint_folder_audiogen", "checkpoint_folder_full", "audex_causal_speech_decoder"
SHARD = "model-00001-of-00002.safetensors"
_TAGS = ["<unk>", "<|im_start|>", "<|im_end|>", "<think>", "</think>"]
_TAGS += [f"<{kind}gen_{edge}>" for kind in ("audio", "speech") for edge in ("start", "end")]


def _decoder_config(size):
    """The real sizes are the defaults of NVIDIA's configuration class."""
    keys = ("hidden_dim", "depth", "heads", "pos_meb_dim", "vq_dim")
    config = dict(zip(keys, (32, 2, 2, 16, 24) if size == "tiny" else (2048, 12, 32, 64, 2048), strict=True))
    levels = [4, 3, 4] if size == "tiny" else [4] * 8
    config |= {"codebook_levels": levels, "codebook_size": math.prod(levels), "token_embed_dim": len(levels)}
    return config | {"model_type": DECODER, "hop_length": 320, "lookahead_steps": 4, "sample_rate": 16_000}


def _save_decoder(folder, config):
    width = config["hidden_dim"]
    shapes = {
        "wav_proj": (width, 320),
        "fc_post_a": (width, config["vq_dim"]),
        "lookahead_conv": (width, 1, 5),
        "lookahead_proj": (width, width, 1),
        "backbone.final_layer_norm": (width,),
        "head.proj": (320, width),
    }
    layer = {"att.c_attn": (3 * width, width), "att.c_proj": (width, width)}
    layer |= {"mlp.fc1": (4 * width, width), "mlp.fc2": (width, 4 * width)}
    layer |= {"att_norm": (width,), "ffn_norm": (width,)}
    for n in range(config["depth"]):
        shapes |= {f"backbone.transformers.{n}.{name}": shape for name, shape in layer.items()}
    shapes = {f"module.{name}.weight": shape for name, shape in shapes.items()}
    shapes |= linear("audex_speech_token_embedder.project_out", config["vq_dim"], config["token_embed_dim"])
    save(folder, config, scale(tensors(shapes, torch.float32), unsaturated=("head.proj", 1 / 4)))


def _save_xcodec(folder, size):
    acoustics = {
        "model_type": "dac",
        "encoder_hidden_size": 64,
        "decoder_hidden_size": 1024,
        "hidden_size": 256,
    }
    acoustics |= dict.fromkeys(("downsampling_ratios", "upsampling_ratios"), (8, 5, 4, 2))
    semantic = {"model_type": "hubert"}
    if size == "tiny":
        acoustics |= {"encoder_hidden_size": 2, "decoder_hidden_size": 64, "hidden_size": 8}
    if size != "real":
        semantic |= {
            "hidden_size": 16 if size == "tiny" else 768,
            "num_hidden_layers": 1,
            "conv_dim": [8] * 7,
        }
        semantic |= {"num_attention_heads": 1, "intermediate_size": 8}
    config = XcodecConfig(acoustic_model_config=acoustics, semantic_model_config=semantic)
    with torch.device("meta"):
        shapes = {name: tuple(tensor.shape) for name, tensor in XcodecModel(config).state_dict().items()}
    weights = scale(
        tensors(shapes, torch.float32),
        tame=(r"res_unit\d\.conv2\.weight", 1 / 4),
        spread_thin=(r"conv_t1\.weight", 2),
        into_the_range_of_sound=(r"acoustic_decoder\.conv2", 1 / 32),
    )
    save(folder, config.to_dict(), weights)


def _save_lm(folder, size, kind, num_codes, end_gain):
    """Only the tokens of the task's own `kind` are in the tokenizer, which keeps it quick to load."""
    (folder / LM).mkdir(parents=True)
    ids = save_tokenizer(folder / LM, _TAGS + [f"<{kind}codec_{n}>" for n in range(num_codes)])
    first = ids[f"<{kind}codec_0>"]
    config = backbone("nemotron_dense", size, 28, 2048, 9216, 16, 8, 128, hidden_act="relu2", norm_eps=1e-5)
    del config["rms_norm_eps"], config["rope_theta"]
    config |= {
        "architectures": ["NemotronDenseForCausalLM"],
        "vocab_size": 205_312 if size == "real" else first + num_codes,
        "rope_parameters": {"rope_type": "default", "rope_theta": 1e8},
        "tie_word_embeddings": False,
    }
    shapes = {
        name: shape
        for name, shape in qwen("model", config).items()
        if not name.endswith(("gate_proj.weight", "q_norm.weight", "k_norm.weight"))
    }
    weights = tensors(shapes | {"lm_head.weight": shapes["model.embed_tokens.weight"]}, torch.bfloat16)
    # As in a trained model, only the codes and their end follow the prompt.
    head, end = weights["lm_head.weight"], ids[f"<{kind}gen_end>"]
    head[:end], head[end + 1 : first], head[first + num_codes :] = 0, 0, 0
    head[end] *= end_gain
    save(folder / FULL, config, scale(weights, quiet=("embed_tokens", 1 / 4), sharp=("q_proj", 4)))
    (folder / FULL / "model.safetensors").rename(folder / FULL / SHARD)
    (folder / FULL / "config.json").rename(folder / LM / "config.json")
    index = {"metadata": {}, "weight_map": dict.fromkeys(weights, SHARD)}
    (folder / LM / "model.safetensors.index.json").write_text(json.dumps(index))
    (folder / "config.json").write_text(json.dumps({"model_type": "nemotron_labs_audex"}))
    return folder


def speech_checkpoint(folder, size="tiny", ends=True):
    _save_decoder(folder / DECODER, config := _decoder_config(size))
    return _save_lm(folder, size, "speech", config["codebook_size"], ends)


def sound_checkpoint(folder, size="tiny", ends=True):
    _save_xcodec(folder / "xcodec", size)
    return _save_lm(folder, size, "audio", 4096, 5 * ends)
