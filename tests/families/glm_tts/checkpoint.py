"""GLM-TTS checkpoints with random weights."""

import base64
import json

import torch

from tests.support.checkpoints import front_ends
from tests.support.checkpoints.hift import hift_tensors
from tests.support.checkpoints.layouts import backbone, linear, save, scale, sizes_of, tensors, transformer

# The last token appears only if the text is split in the wrong places.
TOKENS = [*(bytes([byte]) for byte in range(256)), b"oo", b" d", b" g", b". "]
FLOW_SETTINGS = {"spkr_emb_adaLN": True, "speech_token_cfg": False, "remove_spkr_concat_condition": True}
FLOW_SETTINGS |= {"mel_framerate": 50, "input_frame_rate": 25}


def llm_config(size):
    more = {"tie_word_embeddings": True, "rope_theta": 1e4, "rms_norm_eps": 1e-5}
    return backbone("llama", size, 28, 2048, 6144, 16, 4, 128, vocabulary=98_304, **more)


def llm_shapes(size):
    config = llm_config(size)
    table = {"model.embed_tokens.weight": (config["vocab_size"], config["hidden_size"])}
    return transformer("model", *sizes_of(config)) | table


def flow_shapes(size):
    width, depth, text, codes = (128, 1, 32, 300) if size == "tiny" else (768, 18, 512, 100_000)
    shapes = linear("time_embed.time_mlp.0", width, 256) | linear("time_embed.time_mlp.2", width, width)
    shapes |= {"text_emb_layer.text_embed.weight": (codes + 1, text), "rotary_embed.inv_freq": (32,)}
    for block in (f"text_emb_layer.text_blocks.{n}" for n in range(4)):
        shapes |= linear(f"{block}.dwconv", text, 1, 7) | _norm(f"{block}.norm", text)
        shapes |= linear(f"{block}.pwconv1", 2 * text, text) | linear(f"{block}.pwconv2", text, 2 * text)
        shapes |= {f"{block}.grn.{part}": (1, 1, 2 * text) for part in ("gamma", "beta")}
    shapes |= linear("emb_concator.proj", width, 160 + text)
    for n in (0, 2):
        shapes |= linear(f"emb_concator.conv_pos_embed.conv1d.{n}", width, width // 16, 31)
    for block in (f"transformer_blocks.{n}" for n in range(depth)):
        shapes |= linear(f"{block}.attn_norm.linear", 6 * width, width + 192)
        shapes |= linear(f"{block}.ff.ff.0.0", 2 * width, width) | linear(
            f"{block}.ff.ff.2", width, 2 * width
        )
        for part in ("q", "k", "v", "out.0"):
            shapes |= linear(f"{block}.attn.to_{part}", width, width)
    shapes |= linear("norm_out.linear", 2 * width, width + 192) | linear("proj_out", 80, width)
    return {f"estimator.{name}": shape for name, shape in shapes.items()}


def whisper_config(size):
    """The small one has short blocks, so that a short recording spans several."""
    width, heads, layers, codes, block = (
        (1280, 20, 16, 32_768, 200) if size == "real" else (32, 2, 2, 300, 20)
    )
    return {
        "model_type": "whisper",
        "num_mel_bins": 128,
        "d_model": width,
        "encoder_attention_heads": heads,
        "encoder_ffn_dim": 4 * width,
        "encoder_layers": 2 * layers,
        "pooling_kernel_size": 2,
        "pooling_position": layers,
        "pooling_type": "avg",
        "quantize_causal_block_size": block,
        "quantize_ema_decay": 0.99,
        "quantize_position": layers,
        "quantize_vocab_size": codes,
    }


def whisper_shapes(config):
    width, codes = config["d_model"], config["quantize_vocab_size"]
    shapes = linear("conv1", width, 128, 3) | linear("conv2", width, width, 3)
    shapes |= {"embed_positions.weight": (1500, width), "embed_positions2.weight": (750, width)}
    shapes |= {"codebook.weight": (codes, width), "ema_weight": (codes, width), "ema_count": (codes,)}
    for layer in (f"layers.{n}" for n in range(config["quantize_position"])):
        for part in ("q", "k", "v", "out"):
            shapes |= linear(f"{layer}.self_attn.{part}_proj", width, width, bias=part != "k")
        shapes |= linear(f"{layer}.fc1", 4 * width, width) | linear(f"{layer}.fc2", width, 4 * width)
        shapes |= _norm(f"{layer}.self_attn_layer_norm", width) | _norm(f"{layer}.final_layer_norm", width)
    return {f"model.encoder.{name}": shape for name, shape in shapes.items()}


def _norm(name, width):
    return {f"{name}.weight": (width,), f"{name}.bias": (width,)}


def checkpoint(folder, size="tiny", ends=True):
    text, flow, hift, front_end = parts = [
        folder / name for name in ("vq32k-phoneme-tokenizer", "flow", "hift", "frontend")
    ]
    for part in parts:
        part.mkdir(parents=True)
    whisper = whisper_config(size)
    tags = ["<|endoftext|>", "<|user|>", "<|begin_of_audio|>"]
    tags += [f"<|audio_{n}|>" for n in range(whisper["quantize_vocab_size"])]
    added = {len(TOKENS) + n: {"content": tag} for n, tag in enumerate(tags)}
    (text / "tokenizer_config.json").write_text(json.dumps({"added_tokens_decoder": added}))
    ranks = (b"%s %d\n" % (base64.b64encode(token), rank) for rank, token in enumerate(TOKENS))
    (text / "tokenizer.model").write_bytes(b"".join(ranks))

    # The head is tied, so a token with a large embedding would follow itself for ever.
    llm = scale(tensors(llm_shapes(size), torch.float32), varied=("embed", 1 / 16), attentive=("q_proj", 2))
    llm["model.embed_tokens.weight"][len(TOKENS) + tags.index("<|user|>")] *= 2 * ends
    save(folder / "llm", llm_config(size), llm)
    encoder = tensors(whisper_shapes(whisper), torch.float32)
    scale(encoder, varied=("embed_positions", 16), attentive=("[qv]_proj.weight", 2))
    save(folder / "speech_tokenizer", whisper, encoder)
    settings = "".join(f"  {key}: {value}\n" for key, value in FLOW_SETTINGS.items())
    (flow / "config.yaml").write_text(f"flow: !new:flow.flow.Flow\n{settings}")
    weights = scale(tensors(flow_shapes(size), torch.float32), audible=("text_embed.weight", 4))
    weights["estimator.rotary_embed.inv_freq"] = 10_000 ** -(torch.arange(32) / 32)
    torch.save({"model": weights}, flow / "flow.pt")
    vocoder = hift_tensors(size)
    vocoder["conv_post.bias"][:9] += 1  # These are the logarithms of the magnitudes.
    torch.save(vocoder, hift / "hift.pt")
    front_ends.speaker_encoder(front_end / "campplus.onnx")
    return folder
