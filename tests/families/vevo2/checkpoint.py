"""Vevo2 checkpoints with random weights, with a Whisper inside."""

import json

import torch

from omnibus_services.tts.vevo2.files import FLOW, LM, TOKENIZER, VOCODER, WHISPER
from tests.support.checkpoints import vocos
from tests.support.checkpoints.layouts import (
    backbone,
    linear,
    qwen,
    save,
    save_tokenizer,
    scale,
    tensors,
    transformer,
)

AUDIO = {"sample_rate": 24_000, "hop_size": 480, "n_fft": 1920, "win_size": 1920, "num_mels": 128}
AUDIO |= {"fmin": 0, "fmax": 12_000, "mel_mean": -4.92, "mel_var": 8.14}


def checkpoint(folder, size="tiny", ends=True):
    codes = 16_384 if size == "real" else 256
    _save_lm(folder / LM, size, codes, ends)
    _save_flow(folder / FLOW, size, codes, _save_encoders(folder, size == "real", codes))
    width, layers = (16, 2) if size == "tiny" else (1024, 30)
    sizes = {"input_channels": 128, "dim": width, "intermediate_dim": 4 * width, "num_layers": layers}
    config = {"preprocess": AUDIO, "model": {"vocos": sizes | {"n_fft": 1920, "hop_size": 480}}}
    weights = tensors(vocos.vocoder(*sizes.values(), 1920), torch.float32)
    save(folder / VOCODER, config, weights | {"head.istft.window": torch.hann_window(1920)})
    return folder


def _save_lm(folder, size, codes, ends):
    config = backbone("qwen2", size, 24, 896, 4864, 14, 2, 64, vocabulary=168_576, tie_word_embeddings=True)
    folder.mkdir(parents=True)
    tags = [f"<|{tag}|>" for tag in ("im_start", "im_end", "content_style_start", "content_style_end")]
    # In alphabetical order, a token's place does not give its code.
    ids = save_tokenizer(folder, tags + sorted(f"<|content_style_{n}|>" for n in range(codes)))
    weights = tensors(qwen("model", config), torch.bfloat16)
    # The head is tied. So small rows keep a token from predicting itself, and smaller ones are never drawn.
    rows, first = weights["model.embed_tokens.weight"].div_(64), ids["<|content_style_0|>"]
    rows[first : first + codes] *= 8
    rows[ids["<|im_end|>"]] *= 12 * ends
    rows[ids["<|content_style_end|>"]] *= 12 * ends
    save(folder, config, scale(weights, every_token_matters=(r"q_proj\.weight", 4)))
    (folder / "generation_config.json").write_text(json.dumps({"repetition_penalty": 1.1}))
    (folder / "amphion_config.json").write_text("{}")


def _save_encoders(folder, real, codes):
    """Save Whisper's encoder and the content-style tokenizer, and return the tokenizer's config."""
    width, layers, heads = (1024, 24, 16) if real else (8, 1, 1)
    shapes = linear("conv1", width, 80, 3) | linear("conv2", width, width, 3)
    norms = ["layer_norm"]
    for layer in (f"layers.{n}" for n in range(layers)):
        for part in ("q", "k", "v", "out"):
            shapes |= linear(f"{layer}.self_attn.{part}_proj", width, width, bias=part != "k")
        shapes |= linear(f"{layer}.fc1", 4 * width, width) | linear(f"{layer}.fc2", width, 4 * width)
        norms += [f"{layer}.{part}_layer_norm" for part in ("self_attn", "final")]
    shapes |= {f"{norm}.{part}": (width,) for norm in norms for part in ("weight", "bias")}
    shapes["embed_positions.weight"] = (1500, width)
    config = {"model_type": "whisper", "d_model": width, "encoder_ffn_dim": 4 * width}
    config |= {"encoder_layers": layers, "encoder_attention_heads": heads}
    shapes = {f"model.encoder.{name}": shape for name, shape in shapes.items()}
    save(folder / WHISPER, config, tensors(shapes, torch.float32))

    hidden, *encoder = (1024, 384, 2048, 12) if real else (12, 16, 32, 2)
    shapes = vocos.quantizer("quantizer", hidden, codes)
    for part, channels in (("whisper", width), ("chromagram", 24)):
        shapes |= linear(f"{part}_input_layer", hidden, channels) | linear(
            f"{part}_output_layer", channels, hidden
        )
    for n, part in ((0, "encoder"), (2, "decoder")):
        shapes |= linear(f"downsample_layers.{n}", hidden, hidden, 3) | linear(
            f"upsample_layers.{n}", hidden, hidden, 4
        )
        shapes |= vocos.projected_backbone(part, hidden, *encoder)
    save(folder / TOKENIZER, {}, tensors(shapes, torch.float32))
    (folder / TOKENIZER / "config.json").unlink()
    sizes = dict(zip(("vocos_dim", "vocos_intermediate_dim", "vocos_num_layers"), encoder, strict=True))
    config = {"downsample_rate": 4, "codebook_size": codes, "hidden_size": hidden, "use_normed_whisper": True}
    return config | {"whisper_dim": width, "chromagram_dim": 24, "encoder": sizes, "decoder": sizes}


def _save_flow(folder, size, codes, tokenizer):
    width, layers, heads = (16, 1, 2) if size == "tiny" else (1024, 16, 16)
    shapes = {}
    for name, shape in transformer(
        "diff_estimator", layers, width, 4 * width, heads, heads, width // heads
    ).items():
        is_norm = name.endswith("norm.weight")
        shapes |= linear(name.replace(".weight", ".to_weight"), width, width) if is_norm else {name: shape}
    mlps = {"diff_step": (width, width), "cond": (width, width), "mel": (128, width), "mel_out": (width, 128)}
    mlps = {f"diff_estimator.{name}_mlp": ends for name, ends in mlps.items()} | {
        "repa_mlp_layer": (width, width)
    }
    for name, (inputs, outputs) in mlps.items():
        shapes |= linear(f"{name}.0", 4 * width, inputs) | linear(f"{name}.2", outputs, 4 * width)
    shapes |= linear("resampling_layers.0", width, width, 4) | linear("resampling_layers.2", width, width, 4)
    weights = tensors(shapes | {"cond_emb.weight": (codes, width)}, torch.float32)
    sizes = {"mel_dim": 128, "hidden_size": width, "num_layers": layers, "num_heads": heads}
    sizes |= {
        "cond_codebook_size": codes,
        "cond_scale_factor": 4,
        "repa": {"layer_index": 0, "output_dim": width},
    }
    config = {"preprocess": AUDIO, "model": {"flow_matching_transformer": sizes, "coco": tokenizer}}
    save(
        folder, config, scale(weights, codes_matter=(r"cond_emb", 16), time_matters=(r"to_weight\.weight", 2))
    )
    statistics = tensors(dict.fromkeys(("mean", "std"), (tokenizer["whisper_dim"],)), torch.float32)
    torch.save(statistics | {"std": 1 + statistics["std"]}, folder / "whisper_stats.pt")
