"""VoxCPM2 checkpoints with random weights: tiny, or of the published size."""

import json
import string

import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, models, normalizers, processors

from tests.support.checkpoints.layouts import linear, save, tensors, transformer


def config_of(size):
    tiny = size == "tiny"
    head = 16 if tiny else 128
    factors = [1 + n / 8 for n in range(head // 2)]
    lm = {
        "hidden_size": 48 if tiny else 2048,
        "intermediate_size": 96 if tiny else 6144,
        "num_hidden_layers": 2 if tiny else 28,
        "num_attention_heads": 4 if tiny else 16,
        "num_key_value_heads": 2,
        "kv_channels": head,
        "vocab_size": 512 if tiny else 73_448,
        "rms_norm_eps": 1e-5,
        "rope_theta": 10_000,
        "max_position_embeddings": 32_768,
        "rope_scaling": {
            "type": "longrope",
            "long_factor": factors[::-1],
            "short_factor": factors,
            "original_max_position_embeddings": 32_768,
        },
        "bos_token_id": 1,
        "eos_token_id": 2,
        "use_mup": False,
        "scale_emb": 12,
        "dim_model_base": 256,
        "scale_depth": 1.4,
    }
    local = {"hidden_dim": 32, "ffn_dim": 64, "num_heads": 4, "num_layers": 2, "kv_channels": head}
    if not tiny:
        local |= {"hidden_dim": 1024, "ffn_dim": 4096, "num_heads": 16, "num_layers": 12}
    return {
        "architecture": "voxcpm2",
        "lm_config": lm,
        "patch_size": 4,
        "feat_dim": 8 if tiny else 64,
        "scalar_quantization_latent_dim": 12 if tiny else 512,
        "scalar_quantization_scale": 9,
        "residual_lm_num_layers": 2 if tiny else 8,
        "residual_lm_no_rope": True,
        "encoder_config": local,
        "dit_config": local | {"cfm_config": {"solver": "euler"}},
        "audio_vae_config": {
            "encoder_dim": 4 if tiny else 128,
            "encoder_rates": [2, 5, 8, 8],
            "latent_dim": 8 if tiny else 64,
            "decoder_dim": 256 if tiny else 2048,
            "decoder_rates": [8, 6, 5, 2, 2, 2],
            "sr_bin_boundaries": [20_000, 30_000, 40_000],
            "sample_rate": 16_000,
            "out_sample_rate": 48_000,
        },
        "max_length": 8192,
        "dtype": "float32",  # Only the reference reads this, and on a CPU it is faster in float32.
    }


def network_shapes(config):
    lm, latent, levels = config["lm_config"], config["feat_dim"], config["scalar_quantization_latent_dim"]
    width, local = lm["hidden_size"], config["dit_config"]["hidden_dim"]
    heads = lm["num_key_value_heads"], lm["kv_channels"]
    sizes = width, lm["intermediate_size"], lm["num_attention_heads"], *heads
    shapes = transformer("base_lm", lm["num_hidden_layers"], *sizes)
    shapes |= transformer("residual_lm", config["residual_lm_num_layers"], *sizes)
    for name, key in (
        ("feat_encoder.encoder", "encoder_config"),
        ("feat_decoder.estimator.decoder", "dit_config"),
    ):
        shapes |= transformer(
            name, *(config[key][n] for n in ("num_layers", "hidden_dim", "ffn_dim", "num_heads")), *heads
        )
    shapes |= {"base_lm.embed_tokens.weight": (lm["vocab_size"], width), "stop_head.weight": (2, width)}
    shapes["feat_encoder.special_token"] = (1, 1, 1, local)
    linears = {
        "feat_encoder.in_proj": (local, latent),
        "feat_decoder.estimator.in_proj": (local, latent),
        "feat_decoder.estimator.cond_proj": (local, latent),
        "feat_decoder.estimator.out_proj": (latent, local),
        **{
            f"feat_decoder.estimator.{d}time_mlp.linear_{n}": (local, local)
            for d in ("", "delta_")
            for n in (1, 2)
        },
        "fsq_layer.in_proj": (levels, width),
        "fsq_layer.out_proj": (width, levels),
        "enc_to_lm_proj": (width, local),
        "lm_to_dit_proj": (local, width),
        "res_to_dit_proj": (local, width),
        "fusion_concat_proj": (width, 2 * width),
        "stop_proj": (width, width),
    }
    for name, shape in linears.items():
        shapes |= linear(name, *shape)
    return shapes


def _normed(name, *shape, outputs=None):
    return {
        f"{name}.weight_v": shape,
        f"{name}.weight_g": (shape[0], 1, 1),
        f"{name}.bias": (outputs or shape[0],),
    }


def _units(name, first, width):
    shapes = {}
    for unit in (f"{name}.{n}.block" for n in range(first, first + 3)):
        shapes |= {f"{unit}.{n}.alpha": (1, width, 1) for n in (0, 2)}
        shapes |= _normed(f"{unit}.1", width, 1, 7) | _normed(f"{unit}.3", width, width, 1)
    return shapes


def vae_shapes(config):
    sizes = config["audio_vae_config"]
    latent, width = sizes["latent_dim"], sizes["encoder_dim"]
    shapes = _normed("encoder.block.0", width, 1, 7)
    for n, rate in enumerate(sizes["encoder_rates"], 1):
        name = f"encoder.block.{n}.block"
        shapes |= _units(name, 0, width) | {f"{name}.3.alpha": (1, width, 1)}
        shapes |= _normed(f"{name}.4", 2 * width, width, 2 * rate)
        width *= 2
    shapes |= _normed("encoder.fc_mu", latent, width, 3) | _normed("encoder.fc_logvar", latent, width, 3)
    width = sizes["decoder_dim"]
    shapes |= _normed("decoder.model.0", latent, 1, 7) | _normed("decoder.model.1", width, latent, 1)
    for n, rate in enumerate(sizes["decoder_rates"], 2):
        name = f"decoder.model.{n}.block"
        shapes |= {f"decoder.sr_cond_model.{n}.{part}_embed.weight": (4, width) for part in ("scale", "bias")}
        shapes |= {f"{name}.0.alpha": (1, width, 1)} | _normed(
            f"{name}.1", width, width // 2, 2 * rate, outputs=width // 2
        )
        width //= 2
        shapes |= _units(name, 2, width)
    shapes |= {"decoder.model.8.alpha": (1, width, 1), "decoder.sr_bin_boundaries": (3,)}
    return shapes | _normed("decoder.model.9", 1, width, 7)


def _tokenizer():
    """Build a tokenizer like Llama's, with a few Chinese words."""
    tokens = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    merges = [("你", "好"), ("▁", "你好"), ("世", "界"), ("o", "o"), ("▁", "d")]
    tokens += [*"▁你好世界", *string.ascii_letters, *map("".join, merges)]
    tokenizer = Tokenizer(
        models.BPE({token: n for n, token in enumerate(tokens)}, merges, byte_fallback=True)
    )
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    tokenizer.add_special_tokens(tokens[:3])
    return tokenizer


def checkpoint(folder, size="tiny", ends=True, pickled=True):
    """Write a checkpoint. Unless it `ends`, it speaks up to its limit. The published VAE is `pickled`."""
    config = config_of(size)
    network = tensors(network_shapes(config), torch.bfloat16)
    network["stop_head.weight"] *= ends
    network["stop_head.weight"][0] += ends / 10  # This makes it stop later.
    save(folder, config, network)
    vae = tensors(vae_shapes(config), torch.float32)
    vae["decoder.sr_bin_boundaries"] = torch.tensor(config["audio_vae_config"]["sr_bin_boundaries"]).int()
    vae["decoder.model.9.weight_g"] /= 512  # This brings the audio to a normal level.
    for name in vae:
        if name.endswith("block.3.weight_g"):
            vae[name] /= 4
        elif name.startswith("decoder") and name.endswith("block.1.weight_g") and len(name.split(".")) == 6:
            vae[name] *= 3  # Upsampling lowers the amplitude.
    if pickled:
        torch.save({"state_dict": vae}, folder / "audiovae.pth")
    else:
        save_file(vae, folder / "audiovae.safetensors")
    _tokenizer().save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "LlamaTokenizer"}))
    return folder
