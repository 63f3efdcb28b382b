"""Step-Audio 2 checkpoints with random weights."""

import json

import torch

from tests.support.checkpoints import front_ends
from tests.support.checkpoints.conformer import conformer_shapes, layer_norm_shapes
from tests.support.checkpoints.hift import hift_tensors
from tests.support.checkpoints.layouts import backbone, linear, qwen, save, save_tokenizer, tensors

TAGS = ("<|endoftext|>", "<|BOT|>", "<|EOT|>", "<tts_start>", "<tts_end>", "<tts_pad>")
_FLOW = """flow: !new:cosyvoice2.flow.flow.CausalMaskedDiffWithXvec
  input_size: {width}
  vocab_size: {codes}
  encoder: !new:cosyvoice2.transformer.upsample_encoder_v2.UpsampleConformerEncoderV2
    input_size: {width}
    output_size: {width}
    num_blocks: {blocks}
    num_up_blocks: {up_blocks}
    attention_heads: {heads}
    linear_units: {inner}
  decoder: !new:cosyvoice2.flow.flow_matching.CausalConditionalCFM
    inference_cfg_rate: 0.7
    estimator: !new:cosyvoice2.flow.decoder_dit.DiT
      in_channels: 320
      out_channels: 80
      depth: {depth}
      num_heads: {heads}
      head_dim: {head_dim}
      hidden_size: {width}
"""


def _flow_sizes(size):
    keys = ("codes", "width", "inner", "heads", "head_dim", "blocks", "up_blocks", "depth")
    values = (300, 32, 128, 2, 16, 2, 1, 2) if size == "tiny" else (6561, 512, 2048, 8, 64, 6, 4, 16)
    return dict(zip(keys, values, strict=True))


def _flow_shapes(codes, width, inner, heads, head_dim, blocks, up_blocks, depth):
    shapes = {"input_embedding.weight": (codes, width)} | linear("spk_embed_affine_layer", 80, 192)
    shapes |= linear("encoder_proj", 80, width) | layer_norm_shapes("encoder.after_norm", width)
    for part, layers in (("", blocks), ("up_", up_blocks)):
        shapes |= linear(f"encoder.{part}embed.out.0", width, width)
        shapes |= layer_norm_shapes(f"encoder.{part}embed.out.1", width)
        shapes |= conformer_shapes(f"encoder.{part}encoders", layers, width, inner, heads)
    for name, taps in (
        ("pre_lookahead_layer.conv1", 4),
        ("pre_lookahead_layer.conv2", 3),
        ("up_layer.conv", 5),
    ):
        shapes |= linear(f"encoder.{name}", width, width, taps)
    block = linear("adaLN_modulation.1", 9 * width, width) | layer_norm_shapes("conv.block.3", width)
    block |= linear("mlp.fc1", inner, width) | linear("mlp.fc2", width, inner)
    for part in ("to_q", "to_k", "to_v", "proj"):
        block |= linear(f"attn.{part}", width, width)
    for part, index in (("q", 1), ("k", 6)):
        block |= layer_norm_shapes(f"attn.{part}_norm", head_dim) | linear(
            f"conv.block.{index}", width, width, 3
        )
    dit = {f"blocks.{n}.{name}": shape for n in range(depth) for name, shape in block.items()}
    dit |= linear("t_embedder.mlp.0", width, 256) | linear("t_embedder.mlp.2", width, width)
    dit |= linear("in_proj", width, 320) | linear("final_layer.linear", 80, width)
    dit |= linear("final_layer.adaLN_modulation.1", 2 * width, width)
    return shapes | {f"decoder.estimator.{name}": shape for name, shape in dit.items()}


def checkpoint(folder, size="tiny", ends=True):
    (token2wav := folder / "token2wav").mkdir(parents=True)
    sizes = _flow_sizes(size)
    (token2wav / "flow.yaml").write_text(_FLOW.format(**sizes))
    flow = tensors(_flow_shapes(**sizes), torch.float32)
    for name in flow:  # These norms have only a number for a name.
        flow[name] += name.endswith(("out.1.weight", "block.3.weight"))
    torch.save(flow, token2wav / "flow.pt")
    vocoder = hift_tensors(size)
    vocoder["conv_post.bias"][:9] += 1  # These are the log magnitudes, so it is louder.
    torch.save(vocoder, token2wav / "hift.pt")
    front_ends.speaker_encoder(token2wav / "campplus.onnx")
    front_ends.speech_tokenizer(token2wav / "speech_tokenizer_v2_25hz.onnx", sizes["codes"])

    ids = save_tokenizer(folder, [*TAGS, *(f"<audio_{n}>" for n in range(sizes["codes"] + 1))])
    settings = {"tokenizer_class": "Qwen2Tokenizer", "eos_token": TAGS[0], "pad_token": TAGS[0]}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    lm = backbone("qwen2", size, 28, 3584, 18_944, 28, 4, 128, vocabulary=158_720)
    lm["vocab_size"] = max(lm["vocab_size"], max(ids.values()) + 1)
    shapes = qwen("model", lm) | linear("lm_head", lm["vocab_size"], lm["hidden_size"], bias=False)
    # These two stand for the audio encoder and its adapter, which speech does not need.
    weights = tensors(
        shapes | linear("encoder.conv1", 8, 128, 3) | linear("adapter.conv", 8, 8, 3), torch.bfloat16
    )
    head = weights["lm_head.weight"]
    head[: ids["<audio_0>"]] *= 0.75  # Most tokens are then codes, as they are in a trained model's speech.
    head[max(ids.values()) + 1 :] = 0
    for tag in ("<|endoftext|>", "<|EOT|>"):
        head[ids[tag]] *= 2 * ends
    text_config = {key: lm[key] for key in lm if key not in ("model_type", "head_dim")}
    text_config |= {"num_attention_groups": lm["num_key_value_heads"], "rope_scaling": None}
    config = {"model_type": "step_audio_2", "architectures": ["StepAudio2ForCausalLM"]}
    save(folder, config | {"text_config": text_config}, weights)
    return folder


def base_checkpoint(folder, size="tiny", ends=True):
    return checkpoint(folder / "Step-Audio-2-mini-Base", size, ends)
