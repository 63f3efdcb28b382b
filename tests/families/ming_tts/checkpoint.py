"""Ming-TTS checkpoints with random weights."""

import json
import re

import torch

from tests.support.checkpoints import front_ends
from tests.support.checkpoints.layouts import backbone, linear, qwen, save, save_tokenizer, tensors
from tests.support.reference_audio import make_reference_audio

_TAGS = [
    *(
        f"<|{tag}|>"
        for tag in ("endoftext", "im_start", "im_end", "vision_start", "vision_pad", "vision_end")
    ),
    "<audio>",
    "<audioPatch>",
]


def config_of(size):
    tiny, real = size == "tiny", (24, 896, 4864, 14, 2, 64)
    window = {
        "use_sliding_window": True,
        "sliding_window": 16 if tiny else 64,
        "max_window_layers": 0,
        "vocab_size": 1,
    }
    stack, latent = backbone("qwen2", "tiny" if tiny else "real", *real, **window), 8 if tiny else 64
    local = {
        "hidden_size": 32 if tiny else 1024,
        "depth": 2 if tiny else 8,
        "num_heads": 2 if tiny else 16,
        "mlp_ratio": 4,
    }
    return {
        "model_type": "dense",
        "llm_config": backbone("qwen2", size, *real, tie_word_embeddings=True),
        "audio_tokenizer_config": {
            "sample_rate": 44_100,
            "patch_size": 4,
            "semantic_module_kwargs": None,
            "enc_kwargs": {
                "backbone": stack | {"num_hidden_layers": 24 if size == "real" else 5},
                "input_dim": 882,
                "hop_size": 882,
                "latent_dim": latent,
            },
            "dec_kwargs": {"backbone": stack, "output_dim": 882, "latent_dim": latent},
        },
        "ditar_config": local | {"patch_size": 4, "history_patch_size": 32},
        "aggregator_config": local,
    }


def _stack(name, sizes, inputs, outputs):
    width = sizes["hidden_size"]
    shapes = linear(f"{name}.x_embedder", width, inputs) | linear(
        f"{name}.final_layer.linear", outputs, width
    )
    shapes |= {
        f"{name}.final_layer.norm_final.weight": (width,),
        f"{name}.rotary_embed.inv_freq": (width // sizes["num_heads"] // 2,),
    }
    for block in (f"{name}.blocks.{n}" for n in range(sizes["depth"])):
        shapes |= {f"{block}.norm{n}.weight": (width,) for n in (1, 2)}
        shapes |= linear(f"{block}.mlp.ff.0.0", 4 * width, width) | linear(
            f"{block}.mlp.ff.2", width, 4 * width
        )
        for part in ("q", "k", "v", "out.0"):
            shapes |= linear(f"{block}.attn.to_{part}", width, width)
    return shapes


def _moe_shapes(sizes):
    width, head, inner = sizes["hidden_size"], sizes["head_dim"], sizes["moe_intermediate_size"]
    heads, experts = sizes["num_attention_heads"], sizes["num_experts"]
    layer = {f"{norm}_layernorm.weight": (width,) for norm in ("input", "post_attention")}
    layer["attention.query_key_value.weight"] = ((heads + 2 * sizes["num_key_value_heads"]) * head, width)
    layer["attention.dense.weight"] = (width, heads * head)
    layer |= {f"mlp.{gate}.weight": (experts, width) for gate in ("gate", "image_gate", "audio_gate")}
    mlps = {f"experts.{n}": inner for n in range(experts)} | {"shared_experts": 2 * inner}
    for name, size in mlps.items():
        layer |= {f"mlp.{name}.{part}_proj.weight": (size, width) for part in ("gate", "up")}
        layer[f"mlp.{name}.down_proj.weight"] = (width, size)
    shapes = {
        f"model.{name}.weight": (sizes["vocab_size"], width) for name in ("model.word_embeddings", "lm_head")
    }
    return (
        shapes
        | {"model.model.norm.weight": (width,)}
        | {
            f"model.model.layers.{n}.{name}": shape
            for n in range(sizes["num_hidden_layers"])
            for name, shape in layer.items()
        }
    )


def shapes_of(config):
    encoder, decoder = (config["audio_tokenizer_config"][f"{half}_kwargs"] for half in ("enc", "dec"))
    width, local, latent = (
        config["llm_config"]["hidden_size"],
        config["ditar_config"]["hidden_size"],
        encoder["latent_dim"],
    )
    llm = config["llm_config"]
    shapes = qwen("model.model", llm) if config["model_type"] == "dense" else _moe_shapes(llm)
    shapes |= linear("spk_head", width, 192) | linear("stop_head", 2, width)
    shapes |= _stack("linear_proj_audio", config["aggregator_config"], latent, width) | {
        "linear_proj_audio.word_embedder.weight": (1, local)
    }
    flow = "flowloss.cfm.model"
    shapes |= _stack(flow, config["ditar_config"], latent, latent) | linear(
        f"{flow}.c_embedder.cond_embedder", local, width
    )
    shapes |= linear(f"{flow}.t_embedder.time_mlp.0", local, 256) | linear(
        f"{flow}.t_embedder.time_mlp.2", local, local
    )

    width = encoder["backbone"]["hidden_size"]
    vae = qwen("encoder.encoder", encoder["backbone"]) | qwen(
        "encoder.aggregator", encoder["backbone"] | {"num_hidden_layers": 4}
    )
    vae |= (
        linear("encoder.fc1", width, 882, bias=False)
        | linear("encoder.fc2", width, width)
        | linear("encoder.fc3", 2 * latent, width)
    )
    vae |= {
        "encoder.cls_embed": (1, 1, width),
        "encoder.norm.weight": (width,),
        "encoder.norm.bias": (width,),
    }
    vae |= qwen("decoder.decoder", decoder["backbone"]) | linear("decoder.fc1", width, latent)
    vae |= linear("decoder.head.out", 4 * 882 + 2, width) | {"decoder.head.istft.window": (4 * 882,)}
    return shapes | {f"audio.{name}": shape for name, shape in vae.items()}


def _weights_of(config, ends):
    weights = tensors(shapes_of(config), torch.bfloat16)
    weights["audio.decoder.head.istft.window"] = torch.hann_window(4 * 882)
    weights["audio.decoder.head.out.bias"] += 0.5  # This brings the audio to a normal level.
    for name, tensor in weights.items():
        if name.endswith("inv_freq"):
            weights[name] = 10_000 ** -(torch.arange(len(tensor)) / len(tensor))
    weights["stop_head.bias"][0] += 1 if ends else 100
    return weights


def checkpoint(folder, size="tiny", ends=True):
    config = config_of(size)
    save(folder, config, _weights_of(config, ends))
    save_tokenizer(folder, _TAGS)
    front_ends.speaker_encoder(folder / "campplus.onnx")
    return folder


def flash_checkpoint(folder, size="tiny", ends=True):
    """Save the dense model's tensors as the talker of Ming-flash-omni, with one built-in voice."""
    config, talker = config_of(size), folder / "talker"
    weights = _weights_of(config, ends)
    weights["stop_head.bias"][0] -= 100 * ends  # It ends as soon as it may.
    vae = {
        name.removeprefix("audio."): weights.pop(name) for name in list(weights) if name.startswith("audio.")
    }
    save(talker / "vae", config["audio_tokenizer_config"], vae)
    latent = config["audio_tokenizer_config"]["enc_kwargs"]["latent_dim"]
    local = config["aggregator_config"] | {"in_channels": latent, "attn_backend": "torch"}
    flow = local | {"llm_cond_dim": config["llm_config"]["hidden_size"]}
    sizes = {"flowmodel": flow, "aggregator": local, "patch_size": 4, "history_patch_size": 32, "steps": 10}
    renamed = {
        re.sub(r"^(model|flowloss)\.", "", name).replace("linear_proj_audio", "aggregator"): tensor
        for name, tensor in weights.items()
    }
    save(talker, sizes | {"architectures": ["BailingTalker2"]}, renamed)
    (folder / "config.json").write_text(json.dumps({"model_type": "bailingmm_moe_v2_lite"}))
    (talker / "llm").mkdir()
    (talker / "llm/config.json").write_text(json.dumps(config["llm_config"]))
    save_tokenizer(talker / "llm", _TAGS, word='":Ġnull,Ġ"')
    front_ends.speaker_encoder(talker / "campplus.onnx")
    (talker / "data/spks").mkdir(parents=True)
    (talker / "data/spks/prompt.wav").write_bytes(make_reference_audio(44_100, 1.1, 200))
    presets = {"DB30": {"prompt_text": "Oh.", "prompt_wav_path": "data/spks/prompt.wav"}}
    (talker / "data/voice_name.json").write_text(json.dumps(presets))
    return folder


def moe_checkpoint(folder, size="tiny", ends=True):
    """A `cut` one has four layers of 16 experts, since all 64 would take 9 GB in float32."""
    sizes = backbone("bailing_moe", size, 28, 2048, 5632, 16, 4, 128, vocabulary=126_464) | {
        "head_dim": 128,  # The reference splits a head among RoPE's three axes at fixed places.
        "rope_theta": 6e5,
        "rope_scaling": {"type": "3D", "factor": None},
        "num_experts": {"tiny": 6, "cut": 16, "real": 64}[size],
        "num_experts_per_tok": 2 if size == "tiny" else 6,
        "num_shared_experts": 2,
        "moe_intermediate_size": 16 if size == "tiny" else 1408,
        "multi_gate": True,
        "use_bias": False,
        "pad_token_id": 0,
        "image_start_token": 0,
        "video_start_token": 0,
    }
    config = config_of(size) | {"model_type": "bailingmm", "llm_config": sizes}
    save(folder, config, _weights_of(config, ends))
    save_tokenizer(
        folder, ["<|endoftext|>", "<role>", "</role>", "<spk>", "</spk>", "<audio>", "<audioPatch>"]
    )
    front_ends.speaker_encoder(folder / "campplus.onnx")
    return folder
