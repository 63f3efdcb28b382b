"""MOSS-TTS checkpoints with random weights: `delay` with the first codec, `local` with the stereo one."""

import torch

from tests.support.checkpoints.layouts import (
    backbone,
    linear,
    normed,
    qwen,
    save,
    save_tokenizer,
    scale,
    tensors,
)

_TAGS = (
    "pad",
    "im_start",
    "im_end",
    "audio_start",
    "audio_end",
    "audio_user_slot",
    "audio_assistant_gen_slot",
    "audio_assistant_delay_slot",
)
# These are the tags' ids in the tokenizer.
_IDS = {f"{tag}_token_id": number for number, tag in enumerate(_TAGS, 263)}


def config_of(variant, size):
    tiny = size == "tiny"
    shared = _IDS | {"model_type": f"moss_tts_{variant}", "audio_vocab_size": 1024, "audio_pad_code": 1024}
    if variant == "delay":
        lm = backbone(
            "qwen3", size, 36, 4096, 12_288, 32, 8, 128, vocabulary=155_648, max_position_embeddings=2048
        )
        return shared | {"language_config": lm, "n_vq": 6 if tiny else 32, "sampling_rate": 24_000}
    lm = backbone("qwen3", size, 36, 2560, 9728, 32, 8, 128, max_position_embeddings=2048)
    local = {"n_embd": lm["hidden_size"], "n_inner": lm["intermediate_size"], "n_head": 4 if tiny else 32}
    local |= {"activation_function": "silu", "layer_norm_epsilon": 1e-6, "rope_base": 1e6}
    shared["audio_assistant_slot_token_id"] = _IDS["audio_assistant_gen_slot_token_id"]
    return shared | {
        "qwen3_config": lm,
        "gpt2_config": local,
        "n_vq": 4 if tiny else 12,
        "local_text_head_mode": "binary",
        "sampling_rate": 48_000,
    }


def shapes_of(config):
    codebooks, lm = range(config["n_vq"]), config.get("language_config") or config["qwen3_config"]
    width = lm["hidden_size"]
    if "gpt2_config" not in config:
        shapes = qwen("language_model", lm) | {"lm_heads.0.weight": (lm["vocab_size"], width)}
        return shapes | {
            f"{name}.weight": (1025, width)
            for n in codebooks
            for name in (f"emb_ext.{n}", f"lm_heads.{n + 1}")
        }
    shapes = qwen("transformer", lm) | {
        "text_lm_head.weight": (lm["vocab_size"], width),
        "local_text_lm_head.weight": (2, width),
    }
    shapes |= {
        f"audio_{part}.{n}.weight": (1024, width) for n in codebooks for part in ("embeddings", "lm_heads")
    }
    return shapes | gpt2_shapes("local_transformer", 1, width, lm["intermediate_size"])


def gpt2_shapes(name, layers, width, inner):
    def norm(name):
        return {f"{name}.{part}": (width,) for part in ("weight", "bias")}

    layer = linear("attn.c_attn", 3 * width, width) | linear("attn.c_proj", width, width) | norm("ln_1")
    layer |= linear("mlp.fc_in", inner, width) | linear("mlp.fc_out", width, inner) | norm("ln_2")
    shapes = {f"{name}.h.{n}.{part}": shape for n in range(layers) for part, shape in layer.items()}
    return shapes | norm(f"{name}.ln_f")


def codec_stage(inputs, outputs, width, heads, layers, **more):
    sizes = {"input_dimension": inputs, "output_dimension": outputs, "d_model": width}
    sizes |= {"dim_feedforward": 4 * width, "num_heads": heads, "num_layers": layers}
    kind = {"causal": True, "norm": "layer_norm", "positional_embedding": "rope", "gating": "none"}
    kind |= {"conv_layout": True, "module_type": "Transformer", "max_period": 10_000, "layer_scale": 0.01}
    return sizes | kind | more


def patch(size):
    return {"module_type": "PatchedPretransform", "patch_size": size}


def codec_config(variant, size):
    """The second codec's extra stages have a shorter context, since their rate is higher."""
    tiny, stereo = size == "tiny", variant == "local"
    width = 32 if tiny else 768
    widest = 48 if tiny else 1280

    def stage(inputs, outputs, width, **more):
        heads, layers = (2, 1) if tiny else (width // 64, 32 if width == widest else 12)
        return codec_stage(inputs, outputs, width, heads, layers, **more)

    briefer = [
        {"context_duration": seconds / (10 if tiny else 1)} for seconds in ((1, 2, 4, 8) if stereo else ())
    ]
    narrow = [*briefer, {}] if stereo else [{}] * 3
    encoder, decoder = [patch(240)], [patch(240)]
    for n, more in enumerate(narrow):
        last = n + 1 == len(narrow)
        encoder += [stage(width if n else 240, (widest if last else width) // 2, width, **more), patch(2)]
        decoder += [stage((widest if last else width) // 2, width if n else 240, width, **more), patch(2)]
    return {
        "sampling_rate": 48_000 if stereo else 24_000,
        "downsample_rate": 3840 if stereo else 1920,
        "number_channels": 1 + stereo,
        "causal_transformer_context_duration": 0.8 if tiny else 10,
        "encoder_kwargs": [*encoder, stage(widest, width, widest)],
        "decoder_kwargs": [stage(width, widest, widest), *reversed(decoder)],
        "quantizer_kwargs": {
            "input_dim": width,
            "rvq_dim": 16 if tiny else 512,
            "output_dim": width,
            "num_quantizers": 6 if tiny else 32,
        },
    }


def codec_shapes(config):
    """The two codecs name their layers differently."""
    stereo, shapes = config["number_channels"] == 2, {}
    names = (
        ("self_attn.in_proj", "self_attn.out_proj", "ffn.0", "ffn.2")
        if stereo
        else ("self_attn.in_projs.0", "self_attn.out_projs.0", "linear1", "linear2")
    )
    for half in ("encoder", "decoder"):
        for n, stage in enumerate(config[f"{half}_kwargs"]):
            if not (width := stage.get("d_model")):
                continue
            sizes = (3 * width, width), (width, width), (4 * width, width), (width, 4 * width)
            layer = {f"{name}.weight": shape for name, shape in zip(names, sizes, strict=True)}
            layer |= {
                name.format(k): (width,)
                for k in (1, 2)
                for name in ("norm{}.weight", "norm{}.bias", "layer_scale_{}.scale")
            }
            shapes |= {
                f"{half}.{n}.transformer.layers.{k}.{name}": shape
                for k in range(stage["num_layers"])
                for name, shape in layer.items()
            }
            for name, shape in (
                ("input", (width, stage["input_dimension"])),
                ("output", (stage["output_dimension"], width)),
            ):
                shapes |= {f"{half}.{n}.{name}_proj.weight": shape} if stereo or shape[0] != shape[1] else {}
    outer, inner, codebooks = (
        config["quantizer_kwargs"][key] for key in ("input_dim", "rvq_dim", "num_quantizers")
    )
    shapes |= normed("quantizer.input_proj", inner, outer, 1, bias=inner) | normed(
        "quantizer.output_proj", outer, inner, 1, bias=outer
    )
    for name in (f"quantizer.quantizers.{n}" for n in range(codebooks)):
        shapes |= normed(f"{name}.in_proj", 8, inner, 1, bias=8) | normed(
            f"{name}.out_proj", inner, 8, 1, bias=inner
        )
        shapes[f"{name}.codebook.weight"] = (1024, 8)
    return shapes


def save_codec(folder, config):
    last = len(config["decoder_kwargs"]) - 2
    weights = scale(
        tensors(codec_shapes(config), torch.bfloat16),
        into_the_range_of_sound=(rf"decoder\.{last}\.output_proj", 1 / 16),
    )
    save(folder / "audio_tokenizer", config, weights)


def tuned_checkpoint(folder, name, **options):
    """Only its folder's name tells a tuned model from the delay variant."""
    return checkpoint(folder / name, **options)


def checkpoint(folder, variant="delay", size="tiny", ends=True):
    config, codec = config_of(variant, size), codec_config(variant, size)
    weights = scale(tensors(shapes_of(config), torch.bfloat16), so_that_the_prompt_counts=("o_proj", 2))
    # Every hidden state gets a large common component, which steers the choice to go on or to stop.
    lm, head, row = (
        ("language_model", "lm_heads.0", _IDS["audio_assistant_gen_slot_token_id"])
        if variant == "delay"
        else ("transformer", "local_text_lm_head", 0)
    )
    weights[f"{lm}.embed_tokens.weight"][:, 0] += 4 if size == "tiny" else 100
    weights[f"{head}.weight"][row, 0] += {"delay": -0.422, "local": 1.5}[variant] if ends else 100
    save(folder, config, weights)
    save_codec(folder, codec)
    assert list(save_tokenizer(folder, [f"<|{tag}|>" for tag in _TAGS]).values()) == list(_IDS.values())
    return folder
