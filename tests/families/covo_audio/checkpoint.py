"""Covo-Audio checkpoints with random weights, and stand-ins for the files that a user brings."""

import json

import numpy as np
import torch

from tests.support.checkpoints.layouts import (
    backbone,
    linear,
    qwen,
    save,
    save_tokenizer,
    scale,
    tensors,
)

_TAGS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]


def decoder_config(size):
    tiny = size == "tiny"
    width, rates = (32, [15, 16]) if tiny else (1024, [5, 3, 2, 2, 2, 2])
    kernels = [3] if tiny else [3, 7, 11]
    stack = {"num_layers": 2 if tiny else 12, "hidden_size": width, "ffn_hidden_size": 4 * width}
    flow = {
        "upsample_factor": 4,
        "token_vocab_size": 16_384 if size == "real" else 368,
        "token_input_dim": width // 2,
        "z_dim": 8 if tiny else 64,
        "spkr_embed_dim": width,
        "transformer": stack | {"num_heads": 2 if tiny else 16, "rotary_bias": True},
    }
    vocoder = {
        "upsample_rates": rates,
        "upsample_kernel_sizes": [2 * rate for rate in rates],
        "upsample_initial_channel": 16 if tiny else 1536,
        "resblock": "1",
        "resblock_kernel_sizes": kernels,
        "resblock_dilation_sizes": [[3] if tiny else [1, 3, 5]] * len(kernels),
        "activation": "snakebeta",
        "snake_logscale": True,
        "latent_dim": flow["z_dim"],
        "causal": True,
    }
    return {
        "data": {"audio": {"sample_rate": 24_000}},
        "model": {"token2latent": flow, "wavegan": vocoder},
        "inference": {"s_steps": 3 if tiny else 10, "cfg_alpha": 1.0},
    }


def _flow_shapes(sizes):
    stack, latent = sizes["transformer"], sizes["z_dim"]
    width, inner = stack["hidden_size"], stack["ffn_hidden_size"]
    shapes = {"token_embedding.weight": (sizes["token_vocab_size"], sizes["token_input_dim"])}
    layers = {
        "token_proj.0": (width, sizes["token_input_dim"]),
        "token_proj.1": (width, width, 8),
        "cond_proj": (width, width + sizes["spkr_embed_dim"]),
        "transformer_input_proj": (width, width + 2 * latent),
        "time_embedder.mlp.0": (width, 256),
        "time_embedder.mlp.2": (width, width),
        "conv_embed.conv": (width, width // 16, 31),
        "output_layer.adaLN_modulation.1": (2 * width, width),
        "output_layer.linear": (latent, width),
    }
    for block in (f"blocks.{n}" for n in range(stack["num_layers"])):
        shapes |= {f"{block}.attn.{part}_proj.weight": (width, width) for part in "qkv"}
        shapes[f"{block}.attn.rotary.inv_freq"] = (width // stack["num_heads"] // 2,)
        layers |= {f"{block}.attn.o_proj": (width, width), f"{block}.modulation_layer.1": (6 * width, width)}
        layers |= {f"{block}.ffn.fc1": (inner, width), f"{block}.ffn.fc2": (width, inner)}
    for name, shape in layers.items():
        shapes |= linear(name, *shape)
    return {f"token2latent.{name}": shape for name, shape in shapes.items()}


def _vocoder_shapes(sizes):
    width, kernels = sizes["upsample_initial_channel"], sizes["resblock_kernel_sizes"]
    shapes = linear("audio_encoder.conv", 4, 1, 3)  # This stands for the VAE's other parts.

    def convolution(name, outputs, *shape):
        parts = {"weight_g": (shape[0], 1, 1), "weight_v": shape, "bias": (outputs,)}
        shapes.update({f"{name}.{part}": size for part, size in parts.items()})

    def activation(name):
        shapes.update({f"{name}.act.{part}": (width,) for part in ("alpha", "beta")})
        shapes.update({f"{name}.{part}.filter": (1, 1, 12) for part in ("upsample", "downsample.lowpass")})

    convolution("conv_pre", width, width, sizes["latent_dim"], 7)
    for stage, size in enumerate(sizes["upsample_kernel_sizes"]):
        convolution(f"ups.{stage}.0", width // 2, width, width // 2, size)
        width //= 2
        for block, taps in enumerate(kernels, stage * len(kernels)):
            for n in range(2 * len(sizes["resblock_dilation_sizes"][0])):
                convolution(f"resblocks.{block}.convs{n % 2 + 1}.{n // 2}", width, width, width, taps)
                activation(f"resblocks.{block}.activations.{n}")
    activation("activation_post")
    convolution("conv_post", 1, 1, width, 7)
    return {f"wavegan.{name}": shape for name, shape in shapes.items()}


def _save_array(path, *shape):
    """It has values even where the checkpoint's tensors are hollow."""
    np.save(path, np.random.default_rng(shape).uniform(0.5, 1.5, shape).astype(np.float32))


def _save_decoder(folder, size):
    config = decoder_config(size)
    flow, vocoder = config["model"]["token2latent"], config["model"]["wavegan"]
    weights = scale(
        tensors(_flow_shapes(flow) | _vocoder_shapes(vocoder), torch.float32), tame=(r"convs2.*_g$", 0.5)
    )
    weights |= {name: torch.hann_window(12)[None, None] / 6 for name in weights if name.endswith("filter")}
    folder.mkdir(parents=True)
    torch.save({"model": weights}, folder / "model.pt")
    _save_array(folder / "global_mean_var.npy", 1, 2 * flow["z_dim"])
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "system_prompt.txt").write_text("Answer aloud.\n")
    # As in the published voice, the second one's latents run three past its codes.
    for name, codes, spare in (("prompt", 3, 0), ("ann", 5, 3)):
        (voice := folder / name).mkdir()
        np.save(voice / "prompt_token.npy", 7 * np.arange(codes)[None])
        _save_array(voice / "prompt_latent.npy", 1, 4 * codes + spare, flow["z_dim"])
        _save_array(voice / "speaker_embed.npy", 1, flow["spkr_embed_dim"])
    return flow["token_vocab_size"]


def checkpoint(folder, size="tiny", ends=True):
    codes = _save_decoder(folder / "token2wav", size)
    lm = backbone("qwen2", size, 28, 3584, 18_944, 28, 4, 128, vocabulary=168_055)
    shapes = qwen("llm.model", lm) | linear("llm.lm_head", lm["vocab_size"], lm["hidden_size"], bias=False)
    # These two stand for the audio encoder and its adapter, which speech does not need.
    shapes |= linear("encoder.conv1", 8, 128, 3) | linear("audio_adapter.conv", 8, 8, 3)
    weights, first_code = tensors(shapes, torch.bfloat16), lm["vocab_size"] - codes
    head = weights["llm.lm_head.weight"]
    head[:first_code] *= 0.75  # Most tokens are then codes, as they are in a trained model's speech.
    head[save_tokenizer(folder, _TAGS)["<|im_end|>"]] *= 2 * ends
    save(folder, {"model_type": "covo_audio", "audio_token_index": first_code, "llm_config": lm}, weights)
    return folder
