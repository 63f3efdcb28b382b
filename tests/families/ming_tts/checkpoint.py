"""Ming-TTS checkpoints with random weights."""

import torch

from tests.support.checkpoints import front_ends
from tests.support.checkpoints.layouts import backbone, linear, qwen, save, save_tokenizer, tensors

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
                "backbone": stack | {"num_hidden_layers": 5 if tiny else 24},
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


def shapes_of(config):
    encoder, decoder = (config["audio_tokenizer_config"][f"{half}_kwargs"] for half in ("enc", "dec"))
    width, local, latent = (
        config["llm_config"]["hidden_size"],
        config["ditar_config"]["hidden_size"],
        encoder["latent_dim"],
    )
    shapes = (
        qwen("model.model", config["llm_config"])
        | linear("spk_head", width, 192)
        | linear("stop_head", 2, width)
    )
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


def checkpoint(folder, size="tiny", ends=True):
    config = config_of(size)
    weights = tensors(shapes_of(config), torch.bfloat16)
    weights["audio.decoder.head.istft.window"] = torch.hann_window(4 * 882)
    weights["audio.decoder.head.out.bias"] += 0.5  # This brings the audio to a normal level.
    for name, tensor in weights.items():
        if name.endswith("inv_freq"):
            weights[name] = 10_000 ** -(torch.arange(len(tensor)) / len(tensor))
    weights["stop_head.bias"][0] += 1 if ends else 100
    save(folder, config, weights)
    save_tokenizer(folder, _TAGS)
    front_ends.speaker_encoder(folder / "campplus.onnx")
    return folder
