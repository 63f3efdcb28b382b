"""Qwen3-TTS checkpoints with random weights: tiny, or of a published size."""

import json

import torch
from tokenizers.pre_tokenizers import ByteLevel

from tests.support.checkpoints.layouts import attention, linear, save, sizes_of, tensors, transformer

_SPECIAL = ["<|endoftext|>", "<|im_start|>", "<|im_end|>", "<tts_pad>", "<tts_text_bos>", "<tts_text_eod>"]
_WORDS = ["assistant", "user", "Good", "Ġday", "Ġthe"]
_TYPES = {"CustomVoice": "custom_voice", "VoiceDesign": "voice_design", "Base": "base"}


def _stack(layers, width, inner, heads, kv_heads, size, **more):
    return {
        "num_hidden_layers": layers,
        "hidden_size": width,
        "intermediate_size": inner,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "head_dim": size,
        "hidden_act": "silu",
    } | more


def configs(task, size):
    """Return the talker's config and the codec's. `size` is tiny, 0b6 or 1b7."""
    tiny = size == "tiny"
    codes = 64 if tiny else 2048
    talker = {
        "tiny": _stack(2, 48, 96, 4, 2, 16, text_hidden_size=40, text_vocab_size=320),
        "0b6": _stack(28, 1024, 3072, 16, 8, 128, text_hidden_size=2048, text_vocab_size=151_936),
        "1b7": _stack(28, 2048, 6144, 16, 8, 128, text_hidden_size=2048, text_vocab_size=151_936),
    }[size]
    common = {"num_code_groups": 16, "rms_norm_eps": 1e-6, "rope_theta": 1e6}
    # One tiny checkpoint has a predictor as wide as its talker, as 0.6B has.
    predictor = (
        _stack(2, 48 if task == "Base" else 32, 64, 4, 2, 16) if tiny else _stack(5, 1024, 3072, 16, 8, 128)
    )
    tags = {
        "pad": 100,
        "bos": 101,
        "eos_token": 102,
        "think": 106,
        "nothink": 107,
        "think_bos": 108,
        "think_eos": 109,
    }
    languages = {"english": 2, "german": 5, "chinese": 7} | (
        {"sichuan_dialect": 14} if task == "CustomVoice" else {}
    )
    speakers = {"serena": 1018, "ryan": 1013, "eric": 827} if task == "CustomVoice" else {}
    talker |= common | {f"codec_{tag}_id": codes + offset for tag, offset in tags.items()}
    talker |= {
        "vocab_size": codes + 1024,
        "code_predictor_config": predictor | common | {"vocab_size": codes},
        "rope_scaling": {
            "interleaved": True,
            "mrope_section": [4, 2, 2] if tiny else [24, 20, 20],
            "rope_type": "default",
        },
        "codec_language_id": {name: codes + offset for name, offset in languages.items()},
        "spk_id": {name: codes + offset for name, offset in speakers.items()},
        "spk_is_dialect": {name: name == "eric" and "sichuan_dialect" for name in speakers},
    }
    ids = {token: number for number, token in enumerate(_SPECIAL, len(_vocabulary()[0]))}
    config = {
        "model_type": "qwen3_tts",
        "tokenizer_type": "qwen3_tts_tokenizer_12hz",
        "tts_model_type": _TYPES[task],
        "tts_model_size": "1b7" if tiny else size,
        "talker_config": talker,
    }
    names = ("im_start", "im_end", "tts_pad", "tts_bos", "tts_eos")
    config |= {f"{name}_token_id": ids[token] for name, token in zip(names, _SPECIAL[1:], strict=True)}
    if task == "Base":
        config["speaker_encoder_config"] = {"enc_dim": talker["hidden_size"], "sample_rate": 24_000}
        if tiny:
            config["speaker_encoder_config"] |= {"enc_channels": [16, 16, 16, 16, 48], "enc_se_channels": 8}
    return config, _codec_config(tiny, codes)


def _codec_config(tiny, codes):
    decoder = _stack(2, 24, 48, 2, 2, 16) if tiny else _stack(8, 512, 1024, 16, 16, 64)
    decoder |= {
        "latent_dim": 32 if tiny else 1024,
        "codebook_dim": 16 if tiny else 512,
        "decoder_dim": 64 if tiny else 1536,
        "sliding_window": 6 if tiny else 72,
        "codebook_size": codes,
        "num_quantizers": 16,
        "rms_norm_eps": 1e-5,
        "rope_theta": 1e4,
        "upsample_rates": [8, 5, 4, 3],
        "upsampling_ratios": [2, 2],
    }
    encoder = _stack(2, 32, 48, 2, 2, 16) if tiny else _stack(8, 512, 2048, 8, 8, 64)
    encoder |= {
        "hidden_act": "gelu",
        "num_filters": 4 if tiny else 64,
        "codebook_dim": 8 if tiny else 256,
        "vector_quantization_hidden_dimension": 8 if tiny else 256,
        "upsample_groups": encoder["hidden_size"],
        "codebook_size": codes,
        "num_quantizers": 32,
        "max_position_embeddings": 8000,
        "upsampling_ratios": [8, 6, 5, 4],
    }
    rates = {"input_sample_rate": 24_000, "output_sample_rate": 24_000}
    rates |= {
        "decode_upsample_rate": 1920,
        "encode_downsample_rate": 1920,
        "encoder_valid_num_quantizers": 16,
    }
    return {
        "model_type": "qwen3_tts_tokenizer_12hz",
        "decoder_config": decoder,
        "encoder_config": encoder,
    } | rates


def talker_shapes(config):
    talker = config["talker_config"]
    predictor, width, text = (
        talker["code_predictor_config"],
        talker["hidden_size"],
        talker["text_hidden_size"],
    )
    shapes = {}
    for name, stack in (("talker.model", talker), ("talker.code_predictor.model", predictor)):
        norms = {f"self_attn.{part}_norm.weight": (stack["head_dim"],) for part in "qk"}
        shapes |= transformer(name, *sizes_of(stack), norms)
    shapes["talker.model.text_embedding.weight"] = (talker["text_vocab_size"], text)
    shapes["talker.model.codec_embedding.weight"] = shapes["talker.codec_head.weight"] = (
        talker["vocab_size"],
        width,
    )
    shapes |= linear("talker.text_projection.linear_fc1", text, text)
    shapes |= linear("talker.text_projection.linear_fc2", width, text)
    for codebook in range(talker["num_code_groups"] - 1):
        shapes[f"talker.code_predictor.model.codec_embedding.{codebook}.weight"] = (
            predictor["vocab_size"],
            width,
        )
        shapes[f"talker.code_predictor.lm_head.{codebook}.weight"] = (
            predictor["vocab_size"],
            predictor["hidden_size"],
        )
    if predictor["hidden_size"] != width:
        shapes |= linear("talker.code_predictor.small_to_mtp_projection", predictor["hidden_size"], width)
    if config["tts_model_type"] == "base":
        speaker = _speaker_shapes(config["speaker_encoder_config"])
        shapes |= {f"speaker_encoder.{name}": shape for name, shape in speaker.items()}
    return shapes


def _speaker_shapes(config):
    width, *_, joined = config.get("enc_channels", [512, 1536])
    squeezed = config.get("enc_se_channels", 128)
    shapes = linear("blocks.0.conv", width, 128, 5)
    for block in (f"blocks.{n}" for n in (1, 2, 3)):
        shapes |= linear(f"{block}.tdnn1.conv", width, width, 1) | linear(
            f"{block}.tdnn2.conv", width, width, 1
        )
        for part in range(7):
            shapes |= linear(f"{block}.res2net_block.blocks.{part}.conv", width // 8, width // 8, 3)
        shapes |= linear(f"{block}.se_block.conv1", squeezed, width, 1)
        shapes |= linear(f"{block}.se_block.conv2", width, squeezed, 1)
    shapes |= linear("mfa.conv", joined, joined, 1) | linear("asp.tdnn.conv", 128, 3 * joined, 1)
    return shapes | linear("asp.conv", joined, 128, 1) | linear("fc", config["enc_dim"], 2 * joined, 1)


def codec_shapes(config):
    parts = {
        "decoder": _decoder_shapes(config["decoder_config"]),
        "encoder": _mimi_shapes(config["encoder_config"]),
    }
    return {f"{part}.{name}": shape for part, shapes in parts.items() for name, shape in shapes.items()}


def _decoder_shapes(config):
    latent, code_dim, hidden, width = (
        config[key] for key in ("latent_dim", "codebook_dim", "hidden_size", "decoder_dim")
    )
    scales = {f"{part}_layer_scale.scale": (hidden,) for part in ("self_attn", "mlp")}
    shapes = transformer("pre_transformer", *sizes_of(config), scales) | linear(
        "pre_conv.conv", latent, code_dim, 3
    )
    shapes |= linear("pre_transformer.input_proj", hidden, latent) | linear(
        "pre_transformer.output_proj", latent, hidden
    )
    for group, codebooks in (
        ("quantizer.rvq_first", 1),
        ("quantizer.rvq_rest", config["num_quantizers"] - 1),
    ):
        shapes |= {
            f"{group}.input_proj.weight": (code_dim // 2, code_dim, 1),
            f"{group}.output_proj.weight": (code_dim, code_dim // 2, 1),
        }
        for name in (f"{group}.vq.layers.{n}._codebook" for n in range(codebooks)):
            shapes[f"{name}.embedding_sum"] = (config["codebook_size"], code_dim // 2)
            shapes[f"{name}.cluster_usage"] = (config["codebook_size"],)
    for n, ratio in enumerate(config["upsampling_ratios"]):
        name = f"upsample.{n}"
        shapes |= linear(f"{name}.0.conv", latent, latent, ratio) | linear(
            f"{name}.1.dwconv.conv", latent, 1, 7
        )
        shapes |= linear(f"{name}.1.pwconv1", 4 * latent, latent) | linear(
            f"{name}.1.pwconv2", latent, 4 * latent
        )
        shapes |= {f"{name}.1.{part}": (latent,) for part in ("gamma", "norm.weight", "norm.bias")}

    def snake(name):
        return {f"{name}.alpha": (width,), f"{name}.beta": (width,)}

    shapes |= linear("decoder.0.conv", width, latent, 7)
    for n, rate in enumerate(config["upsample_rates"], 1):
        name = f"decoder.{n}.block"
        shapes |= snake(f"{name}.0")
        width //= 2
        shapes |= {f"{name}.1.conv.weight": (2 * width, width, 2 * rate), f"{name}.1.conv.bias": (width,)}
        for unit in (f"{name}.{index}" for index in (2, 3, 4)):
            shapes |= snake(f"{unit}.act1") | linear(f"{unit}.conv1.conv", width, width, 7)
            shapes |= snake(f"{unit}.act2") | linear(f"{unit}.conv2.conv", width, width, 1)
    return shapes | snake("decoder.5") | linear("decoder.6.conv", 1, width, 7)


def _mimi_shapes(config):
    layers, hidden, inner, *heads = sizes_of(config)
    width, code_dim = config["num_filters"], config["codebook_dim"]
    shapes = linear("encoder.layers.0.conv", width, 1, 7)
    for n, ratio in enumerate(reversed(config["upsampling_ratios"])):
        block = f"encoder.layers.{3 * n + 1}.block"
        shapes |= linear(f"{block}.1.conv", width // 2, width, 3) | linear(
            f"{block}.3.conv", width, width // 2, 1
        )
        shapes |= linear(f"encoder.layers.{3 * n + 3}.conv", 2 * width, width, 2 * ratio)
        width *= 2
    shapes |= linear("encoder.layers.14.conv", hidden, width, 3) | {
        "downsample.conv.weight": (hidden, hidden, 4)
    }
    for name in (f"encoder_transformer.layers.{n}" for n in range(layers)):
        shapes |= attention(name, hidden, *heads)
        shapes |= {f"{name}.mlp.fc1.weight": (inner, hidden), f"{name}.mlp.fc2.weight": (hidden, inner)}
        vectors = ("input_layernorm.bias", "post_attention_layernorm.bias", "self_attn_layer_scale.scale")
        shapes |= {f"{name}.{part}": (hidden,) for part in (*vectors, "mlp_layer_scale.scale")}
    for kind, codebooks in (("semantic", 1), ("acoustic", config["num_quantizers"] - 1)):
        group = f"quantizer.{kind}_residual_vector_quantizer"
        shapes |= {
            f"{group}.input_proj.weight": (code_dim, hidden, 1),
            f"{group}.output_proj.weight": (hidden, code_dim, 1),
        }
        for name in (f"{group}.layers.{n}.codebook" for n in range(codebooks)):
            shapes |= {f"{name}.embed_sum": (config["codebook_size"], code_dim), f"{name}.initialized": (1,)}
            shapes[f"{name}.cluster_usage"] = (config["codebook_size"],)
    return shapes


def _vocabulary():
    tokens, merges = sorted(ByteLevel.alphabet()), []
    for word in _WORDS:
        for length in range(2, len(word) + 1):
            tokens.append(word[:length])
            merges.append(f"{word[: length - 1]} {word[length - 1]}")
    return {token: number for number, token in enumerate(tokens)}, merges


def checkpoint(folder, task="CustomVoice", size="tiny", ends=True):
    """Write a checkpoint. Unless it `ends`, it speaks up to its frame limit, as a benchmark needs."""
    config, codec_config = configs(task, size)
    talker = tensors(talker_shapes(config), torch.bfloat16)
    head, end = talker["talker.codec_head.weight"], config["talker_config"]["codec_eos_token_id"]
    head[end] *= ends  # A logit of zero is never among the top k.
    save(folder, config, talker)
    codec = tensors(codec_shapes(codec_config), torch.float32)
    codec["decoder.decoder.6.conv.weight"] /= 64  # This brings the audio to a normal level.
    save(folder / "speech_tokenizer", codec_config, codec)

    vocabulary, merges = _vocabulary()
    added = {n: {"content": token, "special": True} for n, token in enumerate(_SPECIAL, len(vocabulary))}
    extractor = {
        "feature_extractor_type": "EncodecFeatureExtractor",
        "feature_size": 1,
        "sampling_rate": 24_000,
    }
    files = {
        "vocab.json": vocabulary,
        "tokenizer_config.json": {"tokenizer_class": "Qwen2Tokenizer", "added_tokens_decoder": added},
        "preprocessor_config.json": {"processor_class": "Qwen3TTSProcessor"},
        "generation_config.json": {
            "do_sample": True,
            "temperature": 0.9,
            "top_k": 20,
            "repetition_penalty": 1.3,
        },
        "speech_tokenizer/preprocessor_config.json": extractor | {"return_attention_mask": True},
    }
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content))
    (folder / "merges.txt").write_text("\n".join(["#version: 0.2", *merges, ""]))
    return folder
