"""CosyVoice3 checkpoints with random weights."""

import json

import torch
from tokenizers import Tokenizer

from tests.support.checkpoints import front_ends
from tests.support.checkpoints.hift import hift_tensors
from tests.support.checkpoints.layouts import backbone, linear, qwen, save_tokenizer, tensors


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
    vocoder = hift_tensors(size, causal=True)
    for name, weights in (("llm", llm), ("flow", flow), ("hift", vocoder)):
        torch.save(weights, folder / f"{name}.pt")
    front_ends.speaker_encoder(folder / "campplus.onnx")
    front_ends.speech_tokenizer(folder / "speech_tokenizer_v3.onnx", _tokens(size))
    return folder
