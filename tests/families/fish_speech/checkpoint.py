"""Fish Speech S2 checkpoints with random weights."""

import torch

from tests.support.checkpoints.layouts import (
    backbone,
    linear,
    meta_llama_layers,
    normed,
    save,
    save_tokenizer,
    scale,
    sizes_of,
    tensors,
)

_TAGS = [
    f"<|{tag}|>"
    for tag in ("im_start", "im_end", "voice", "phoneme_start", *(f"semantic:{n}" for n in range(4096)))
]
_KEYS = ("n_layer", "dim", "intermediate_size", "n_head", "n_local_heads", "head_dim")
_END, _FIRST_SEMANTIC = 264, 267  # These are their ids in the tokenizer.


def config_of(size):
    slow = dict(zip(_KEYS, sizes_of(backbone("fish", size, 36, 2560, 9728, 32, 8, 128)), strict=True)) | {
        "rope_base": 1e6,
        "norm_eps": 1e-6,
    }
    return {
        "model_type": "fish_qwen3_omni",
        "semantic_start_token_id": _FIRST_SEMANTIC,
        "semantic_end_token_id": _FIRST_SEMANTIC + 4095,
        "text_config": slow
        | {"vocab_size": 155_776 if size == "real" else _FIRST_SEMANTIC + 4096, "max_seq_len": 2048},
        "audio_decoder_config": slow
        | {"n_layer": 2 if size == "tiny" else 4, "vocab_size": 4096, "num_codebooks": 10},
    }


def shapes_of(config):
    slow, fast = config["text_config"], config["audio_decoder_config"]
    norms, width = {f"attention.{part}_norm.weight": (slow["head_dim"],) for part in "qk"}, slow["dim"]
    shapes = meta_llama_layers("text_model.model.", *(slow[key] for key in _KEYS), fused=True, more=norms)
    shapes |= meta_llama_layers("audio_decoder.", *(fast[key] for key in _KEYS), fused=True)
    shapes |= {f"{name}.norm.weight": (width,) for name in ("text_model.model", "audio_decoder")}
    shapes |= {
        f"audio_decoder.{name}.weight": (4096 * n, width)
        for name, n in (("codebook_embeddings", 10), ("embeddings", 1), ("output", 1))
    }
    return shapes | {"text_model.model.embeddings.weight": (slow["vocab_size"], width)}


def _convolution(name, outputs, inputs, taps):
    return normed(f"{name}.conv", outputs, inputs, taps, bias=outputs)


def _units(name, first, width):
    shapes = {}
    for unit in (f"{name}.{n}.block" for n in range(first, first + 3)):
        shapes |= {f"{unit}.{n}.alpha": (1, width, 1) for n in (0, 2)}
        shapes |= _convolution(f"{unit}.1", width, width, 7) | _convolution(f"{unit}.3", width, width, 1)
    return shapes


def _transformer(name, layers, width):
    scales = {f"{part}_layer_scale.gamma": (width,) for part in ("attention", "ffn")}
    shapes = meta_llama_layers(
        f"{name}.", layers, width, 3 * width, width // 64, width // 64, 64, fused=True, more=scales
    )
    return shapes | {f"{name}.norm.weight": (width,), f"{name}.causal_mask": (2, 2)}


def codec_shapes(size):
    latent, narrow, wide, depth = (128, 4, 64, 1) if size == "tiny" else (1024, 64, 1536, 4)
    shapes = _convolution("encoder.block.0", narrow, 1, 7) | _convolution("decoder.model.0", wide, latent, 7)
    for n, (down, up) in enumerate(zip((2, 4, 8, 8), (8, 8, 4, 2), strict=True), 1):
        name = f"encoder.block.{n}.block"
        shapes |= (
            _units(name, 0, narrow)
            | {f"{name}.3.alpha": (1, narrow, 1)}
            | _convolution(f"{name}.4", 2 * narrow, narrow, 2 * down)
        )
        name = f"decoder.model.{n}.block"
        shapes |= {f"{name}.0.alpha": (1, wide, 1)} | normed(
            f"{name}.1.conv", wide, wide // 2, 2 * up, bias=wide // 2
        )
        narrow, wide = 2 * narrow, wide // 2
        shapes |= _units(name, 2, wide)
    shapes |= _transformer("encoder.block.4.block.5", depth, narrow) | {
        "encoder.block.5.alpha": (1, narrow, 1)
    }
    shapes |= _convolution("encoder.block.6", latent, narrow, 3) | _convolution("decoder.model.6", 1, wide, 7)
    shapes["decoder.model.5.alpha"] = (1, wide, 1)
    for side, way in (("pre", "down"), ("post", "up")):
        shapes |= _transformer(f"quantizer.{side}_module", 2 * depth, latent)
        for name in (f"quantizer.{way}sample.{n}" for n in (0, 1)):
            shapes |= linear(f"{name}.0.conv", latent, latent, 2) | linear(
                f"{name}.1.dwconv.conv", latent, 1, 7
            )
            shapes |= linear(f"{name}.1.pwconv1", 4 * latent, latent) | linear(
                f"{name}.1.pwconv2", latent, 4 * latent
            )
            shapes |= {f"{name}.1.{part}": (latent,) for part in ("norm.weight", "norm.bias", "gamma")}
    for name, codes in [
        ("semantic_quantizer.quantizers.0", 4096),
        *((f"quantizer.quantizers.{n}", 1024) for n in range(9)),
    ]:
        shapes[f"quantizer.{name}.codebook.weight"] = (codes, 8)
        for part, outputs, inputs in (("in", 8, latent), ("out", latent, 8)):
            sizes = {"weight_v": (outputs, inputs, 1), "weight_g": (outputs, 1, 1), "bias": (outputs,)}
            shapes |= {f"quantizer.{name}.{part}_proj.{key}": shape for key, shape in sizes.items()}
    return shapes


def checkpoint(folder, size="tiny", ends=True):
    config = config_of(size)
    # A head that is tied to the embeddings would otherwise only repeat its input.
    weights = scale(tensors(shapes_of(config), torch.bfloat16), tied=(r"model\.embeddings", 1 / 8))
    weights["text_model.model.embeddings.weight"][_END] *= 2 * ends
    save(folder, config, weights)
    codec = scale(
        tensors(codec_shapes(size), torch.float32),
        tame=(r"\.block\.\d\.block\.3\.conv.*original0", 1 / 4),
        into_the_range_of_sound=(r"decoder\.model\.6.*(original0|bias)", 1 / 4),
    )
    torch.save(codec, folder / "codec.pth")
    ids = save_tokenizer(folder, _TAGS)
    assert (ids["<|im_end|>"], ids["<|semantic:0|>"]) == (_END, _FIRST_SEMANTIC)
    return folder
