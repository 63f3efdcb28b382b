"""CosyVoice3 checkpoints with random weights."""

import json

import torch
from tokenizers import Tokenizer

from tests.support.checkpoints import front_ends
from tests.support.checkpoints.layouts import backbone, linear, normed, qwen, save_tokenizer, scale, tensors


def backbone_of(size):
    return backbone("qwen2", size, 24, 896, 4864, 14, 2, 64, tie_word_embeddings=True)


def _tokens(size):
    return 300 if size == "tiny" else 6561


def llm_shapes(size):
    lm = backbone_of(size)
    shapes = qwen("llm.model.model", lm) | {"llm.model.lm_head.weight": (lm["vocab_size"], lm["hidden_size"])}
    return shapes | {
        f"{name}.weight": (_tokens(size) + 200, lm["hidden_size"])
        for name in ("llm_decoder", "speech_embedding")
    }


def flow_shapes(size):
    width, depth = (128, 2) if size == "tiny" else (1024, 22)
    dit = (
        linear("time_embed.time_mlp.0", width, 256)
        | linear("time_embed.time_mlp.2", width, width)
        | linear("input_embed.proj", width, 320)
    )
    dit |= (
        linear("norm_out.linear", 2 * width, width)
        | linear("proj_out", 80, width)
        | {"rotary_embed.inv_freq": (32,)}
    )
    for n in (1, 2):
        dit |= linear(f"input_embed.conv_pos_embed.conv{n}.0", width, width // 16, 31)
    for block in (f"transformer_blocks.{n}" for n in range(depth)):
        dit |= linear(f"{block}.attn_norm.linear", 6 * width, width)
        dit |= linear(f"{block}.ff.ff.0.0", 2 * width, width) | linear(f"{block}.ff.ff.2", width, 2 * width)
        for part in ("q", "k", "v", "out.0"):
            dit |= linear(f"{block}.attn.to_{part}", width, width)
    shapes = {"input_embedding.weight": (_tokens(size), 80)} | linear("spk_embed_affine_layer", 80, 192)
    shapes |= linear("pre_lookahead_layer.conv1", width, 80, 4) | linear(
        "pre_lookahead_layer.conv2", 80, width, 3
    )
    return shapes | {f"decoder.estimator.{name}": shape for name, shape in dit.items()}


def _block(name, width, taps):
    shapes = {}
    for part in (f"{half}.{n}" for half in (1, 2) for n in range(3)):
        shapes |= normed(f"{name}.convs{part}", width, width, taps, bias=width) | {
            f"{name}.activations{part}.alpha": (width,)
        }
    return shapes


def vocoder_shapes(size):
    width = 32 if size == "tiny" else 512
    shapes = (
        linear("m_source.l_linear", 1, 9)
        | linear("f0_predictor.classifier", 1, width)
        | normed("conv_pre", width, 80, 5, bias=width)
    )
    for n in range(0, 10, 2):
        shapes |= normed(f"f0_predictor.condnet.{n}", width, *((width, 3) if n else (80, 4)), bias=width)
    for n, (up, down, taps) in enumerate(((16, 30, 7), (11, 6, 7), (7, 1, 11))):
        width //= 2
        shapes |= normed(f"ups.{n}", width, 2 * width, up, bias=width) | linear(
            f"source_downs.{n}", width, 18, down
        )
        shapes |= _block(f"source_resblocks.{n}", width, taps)
        for kernel, taps_too in enumerate((3, 7, 11)):
            shapes |= _block(f"resblocks.{3 * n + kernel}", width, taps_too)
    return shapes | normed("conv_post", 18, width, 7, bias=18)


def checkpoint(folder, size="tiny", ends=True):
    (settings := folder / "CosyVoice-BlankEN").mkdir(parents=True)
    (folder / "cosyvoice3.yaml").write_text("sample_rate: 24000\n")
    (settings / "config.json").write_text(json.dumps(backbone_of(size)))
    save_tokenizer(settings, [])
    Tokenizer.from_file(str(settings / "tokenizer.json")).model.save(str(settings))
    (settings / "tokenizer.json").unlink()
    tags = {
        263 + n: {"content": f"<|{tag}|>", "special": True}
        for n, tag in enumerate(("endoftext", "im_start", "im_end"))
    }
    (settings / "tokenizer_config.json").write_text(
        json.dumps({"tokenizer_class": "Qwen2Tokenizer", "added_tokens_decoder": tags})
    )

    llm = tensors(llm_shapes(size), torch.bfloat16)
    llm["llm.model.lm_head.weight"] = llm["llm.model.model.embed_tokens.weight"]
    controls = llm["llm_decoder.weight"][_tokens(size) :]
    controls[0], controls[2:] = 0, 0
    controls[1] *= 2 * ends
    flow = tensors(flow_shapes(size), torch.float32)
    flow["decoder.estimator.rotary_embed.inv_freq"] = 10_000 ** -(torch.arange(32) / 32)
    vocoder = scale(
        tensors(vocoder_shapes(size), torch.float32),
        tame=(r"convs2.*original0|conv_post.*original0", 1 / 4),
        sometimes_voiced=(r"classifier\.weight", 32),
    )
    for name in vocoder:
        vocoder[name] += name.endswith("alpha")
    for name, weights in (("llm", llm), ("flow", flow), ("hift", vocoder)):
        torch.save(weights, folder / f"{name}.pt")
    front_ends.speaker_encoder(folder / "campplus.onnx")
    front_ends.speech_tokenizer(folder / "speech_tokenizer_v3.onnx", _tokens(size))
    return folder
