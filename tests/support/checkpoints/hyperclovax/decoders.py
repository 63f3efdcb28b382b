"""The audio and image decoders, either tiny or at the reference implementation's default sizes."""

import io
import json
import zipfile

import diffusers
import torch
from safetensors.torch import save_file

from tests.support.checkpoints.layouts import linear, tensors

SPEAKERS = ["fphj", "mhwj", "fkms", "mphw"]
IMAGE_CODES = 64


def drawn(shapes):
    """Draw the tensors. A one-dimensional weight is a norm's gain, so it is centred on 1."""
    values = tensors(shapes, torch.float32)
    for name, tensor in values.items():
        is_gain = name.endswith(("weight", "running_var")) and tensor.ndim == 1
        if is_gain and not name.endswith("norm.weight"):
            values[name] = 1 + tensor
        elif name.endswith("_norm.scale"):
            values[name] = 4 * tensor  # Otherwise attention would be nearly uniform.
    return values


def vocoder_config(fixed, tiny=True, **changes):
    return {
        "finetune": fixed,
        "num_units": 6561,
        "unit_emb_dim": 16 if tiny else 1280,
        "spk_emb_dim": 8 if tiny else 256,
        "upsample_initial_channel": 64 if tiny else 1536,
        "upsample_rates": [5, 4, 4, 3, 2, 2],
        "upsample_kernel_sizes": [10, 8, 8, 6, 4, 4],
        "resblock": "1",
        "resblock_kernel_sizes": [3, 7, 11],
        "resblock_dilation_sizes": [[1, 3, 5]] * 3,
        "activation": "snakebeta",
        "snake_logscale": True,
        "num_spk": 26,
        "spk_hidden_dim": 16 if tiny else 512,
        "num_mels": 100,
        "n_fft": 1024,
        "win_size": 1024,
        "hop_size": 256,
        "fmin": 0,
        "fmax": 8000,
        "sampling_rate": 24_000,
        "global_context_att": False,
        "causal": False,
        "use_tanh_at_final": False,
        "use_bias_at_final": False,
    } | changes


def _vocoder_shapes(config):
    width, shapes = config["upsample_initial_channel"], {}

    def normed(name, kind, shape, outputs, kept, inputs):
        gain, direction = (f"{name}.{kind}.parametrizations.weight.original{n}" for n in (0, 1))
        shapes.update({gain: (shape[0], 1, 1), direction: shape, f"{name}.{kind}.bias": (outputs,)})
        shapes.update({f"{name}.pad_buffer": (1, inputs, kept)} if config["causal"] else {})

    def convolution(name, outputs, inputs, taps, dilation=1):
        normed(name, "conv", (outputs, inputs, taps), outputs, (taps - 1) * dilation, inputs)

    def activation(name):
        shapes.update({f"{name}.act.{part}": (width,) for part in ("alpha", "beta")})
        shapes.update({f"{name}.{part}.filter": (1, 1, 12) for part in ("upsample", "downsample.lowpass")})

    convolution("conv_pre", width, config["unit_emb_dim"] + config["spk_emb_dim"], 7)
    for stage, taps in enumerate(config["upsample_kernel_sizes"]):
        normed(f"ups.{stage}.0", "deconv", (width, width // 2, taps), width // 2, 1, width)
        width //= 2
        for n, size in enumerate(config["resblock_kernel_sizes"]):
            block = f"resblocks.{3 * stage + n}"
            for pair, dilation in enumerate(config["resblock_dilation_sizes"][n]):
                convolution(f"{block}.convs1.{pair}", width, width, size, dilation)
                convolution(f"{block}.convs2.{pair}", width, width, size)
                activation(f"{block}.activations.{2 * pair}")
                activation(f"{block}.activations.{2 * pair + 1}")
    activation("activation_post")
    convolution("conv_post", 1, width, 7)
    if not config["use_bias_at_final"]:
        del shapes["conv_post.conv.bias"]
    speaker = (
        {"weight": (config["num_spk"], config["spk_emb_dim"])}
        if config["finetune"]
        else _ecapa_shapes(config)
    )
    shapes["unit_emb.weight"] = (config["num_units"], config["unit_emb_dim"])
    return shapes | {f"spk_emb.{name}": shape for name, shape in speaker.items()}


def _ecapa_shapes(config):
    width, shapes = config["spk_hidden_dim"], {}

    def norm(name, size):
        shapes.update(
            {f"{name}.{part}": (size,) for part in ("weight", "bias", "running_mean", "running_var")}
        )
        shapes[f"{name}.num_batches_tracked"] = ()

    def unit(convolution, norm_name, *shape):
        shapes[f"{convolution}.weight"] = shape
        norm(norm_name, shape[0])

    unit("layer1.conv", "layer1.bn", width, config["num_mels"], 5)
    for layer in (f"layer{n}" for n in (2, 3, 4)):
        for name in (f"{layer}.Conv1dReluBn{n}" for n in (1, 2)):
            unit(f"{name}.conv", f"{name}.bn", width, width, 1)
        for n in range(7):
            unit(
                f"{layer}.Res2Conv1dReluBn.convs.{n}",
                f"{layer}.Res2Conv1dReluBn.bns.{n}",
                width // 8,
                width // 8,
                3,
            )
        shapes |= linear(f"{layer}.SE_Connect.linear1", 128, width) | linear(
            f"{layer}.SE_Connect.linear2", width, 128
        )
    joined = 3 * width
    shapes |= linear("pooling.linear1", 128, joined * (3 if config["global_context_att"] else 1), 1)
    shapes |= linear("pooling.linear2", joined, 128, 1) | linear("conv", joined, joined, 1)
    norm("bn", 2 * joined)
    norm("bn_out", config["spk_emb_dim"])
    return shapes | linear("linear", config["spk_emb_dim"], 2 * joined)


def _vocoder(config, old_spelling):
    state = drawn(_vocoder_shapes(config))
    low_pass = torch.hann_window(14, periodic=False)[1:-1]
    for name, tensor in state.items():
        if name.endswith("filter"):
            state[name] = low_pass / low_pass.sum() + tensor / 4
        elif name.endswith("original0"):  # These gains keep the waveform from clipping.
            state[name] = (1 + tensor / 10) * (0.8 if "resblocks" in name else 0.08 if "post" in name else 1)
        elif name.endswith("unit_emb.weight"):
            state[name] = tensor * config["unit_emb_dim"]
    if old_spelling:
        for new, old in (("original0", "weight_g"), ("original1", "weight_v")):
            state = {
                name.replace(f"parametrizations.weight.{new}", old): tensor for name, tensor in state.items()
            }
    return state


def audio_decoder(checkpoint, tiny=True, old_spelling=False, **changes):
    (folder := checkpoint / "decoder" / "audio").mkdir(parents=True)
    for name, fixed in (("NCCosybigvganDecoder.mar", True), ("NCZSCosybigvganDecoder.mar", False)):
        config = vocoder_config(fixed, tiny, **changes)
        torch.save({"generator": _vocoder(config, old_spelling)}, saved := io.BytesIO())
        with zipfile.ZipFile(folder / name, "w") as archive:
            archive.writestr("MAR-INF/MANIFEST.json", json.dumps({"model": {"serializedFile": "g_01"}}))
            archive.writestr("g_01", saved.getvalue())
            archive.writestr("config.json", json.dumps(config))
            archive.writestr("model.py", "raise SystemExit('An archive was run.')")
            if fixed:
                archive.writestr("spk_list.txt", "\n".join(SPEAKERS) + "\n")
    return checkpoint


def _flow_shapes(config):
    width, codes, channels = config["hidden_size"], config["context_in_dim"], config["in_channels"]
    shapes = linear("img_in", width, channels + codes) | linear("final_layer.linear", channels, width)
    for part, inputs in (("time", 256), ("vector", codes)):
        shapes |= linear(f"{part}_in.in_layer", width, inputs) | linear(f"{part}_in.out_layer", width, width)
    for block in (f"single_blocks.{n}" for n in range(config["depth_single_blocks"])):
        shapes |= linear(f"{block}.linear1", 7 * width, width) | linear(f"{block}.linear2", width, 5 * width)
        shapes |= linear(f"{block}.modulation.lin", 3 * width, width)
        shapes |= {
            f"{block}.norm.{part}_norm.scale": (width // config["num_heads"],) for part in ("query", "key")
        }
    return shapes | linear("final_layer.adaLN_modulation.1", 2 * width, width)


def image_decoder(checkpoint, depths=(2, 1), heads=2, tiny=True, patchify=False):
    folder, codes = checkpoint / "decoder" / "vision", 12 if tiny else 1536

    def save(part, config, shapes):
        (folder / part).mkdir(parents=True)
        (folder / part / "config.json").write_text(json.dumps(config))
        save_file(drawn(shapes), folder / part / "diffusion_pytorch_model.safetensors", {"format": "pt"})

    for part, depth in zip(("transformer", "transformer2"), depths, strict=False):
        sizes = {"hidden_size": 16 * heads, "num_heads": heads, "axes_dim": [4, 6, 6]}
        config = sizes if tiny else {"hidden_size": 1920, "num_heads": 24, "axes_dim": [8, 36, 36]}
        config |= {"context_in_dim": codes, "vec_in_dim": codes, "depth_single_blocks": depth}
        config |= {"in_channels": 64 if patchify else 16, "use_patchify": patchify}
        save(part, config, _flow_shapes(config))
    embeddings = {"vocab_embeddings": (IMAGE_CODES, codes), "uncond_embedding": (1, codes)}
    save("token_embedder", {"vocab_size": IMAGE_CODES, "embedding_dim": codes}, embeddings)
    vae = {"down_block_types": ["DownEncoderBlock2D"] * 4, "up_block_types": ["UpDecoderBlock2D"] * 4}
    vae |= {"block_out_channels": [4] * 4, "norm_num_groups": 2, "latent_channels": 16}
    vae |= {"scaling_factor": 0.36, "shift_factor": 0.11}
    save(
        "vae",
        vae,
        {name: tensor.shape for name, tensor in diffusers.AutoencoderKL(**vae).state_dict().items()},
    )
    diffusers.FlowMatchEulerDiscreteScheduler(shift=3.0).save_pretrained(folder / "scheduler")
    return checkpoint
