"""A MOSS-TTS-Nano checkpoint with random weights, with its own stereo codec."""

import json

import torch
from sentencepiece.sentencepiece_model_pb2 import ModelProto

from tests.families.moss_tts.checkpoint import codec_stage, gpt2_shapes, patch, save_codec
from tests.support.checkpoints.layouts import scale, tensors

_TAGS = ("pad", "im_start", "im_end", "audio_start", "audio_end", "audio_user_slot", "audio_assistant_slot")
_IDS = {f"{tag}_token_id": number for number, tag in enumerate(_TAGS, 3)}


def config_of(size):
    tiny = size == "tiny"
    width, count = (48, 4) if tiny else (768, 16)
    gpt2 = {
        "n_embd": width,
        "n_inner": 4 * width,
        "n_head": 4 if tiny else 12,
        "vocab_size": 16_384 if size == "real" else 640,
    }
    gpt2 |= {"n_layer": {"tiny": 2, "cut": 4, "real": 12}[size], "activation_function": "gelu_new"}
    gpt2 |= {"layer_norm_epsilon": 1e-5, "position_embedding_type": "rope", "rope_base": 1e4}
    return _IDS | {
        "model_type": "moss_tts_nano",
        "gpt2_config": gpt2,
        "local_transformer_layers": 1,
        "n_vq": count,
        "audio_vocab_size": 1024,
        "audio_codebook_sizes": [1024] * count,
        "audio_pad_token_id": 1024,
    }


def shapes_of(config):
    """The heads are tied to the embeddings, and are left out here."""
    gpt2 = config["gpt2_config"]
    width, inner = gpt2["n_embd"], gpt2["n_inner"]
    shapes = gpt2_shapes("transformer", gpt2["n_layer"], width, inner)
    shapes |= gpt2_shapes("local_transformer", config["local_transformer_layers"], width, inner)
    shapes |= {f"audio_embeddings.{n}.weight": (1024, width) for n in range(config["n_vq"])}
    return shapes | {"transformer.wte.weight": (gpt2["vocab_size"], width)}


def codec_config(size):
    """Unlike the larger codecs, it merges positions after its last transformer too."""
    tiny = size == "tiny"
    outer, width, heads = (32, 16, 1) if tiny else (768, 256, 4)
    encoder, decoder, inputs = [patch(240)], [patch(240)], 240
    for merged, layers, seconds in ((2, 4, 4), (2, 2, 6), (2, 2, 8), (4, 4, 10)):
        sizes = {"width": width, "heads": heads, "layers": 1 if tiny else layers}
        sizes["context_duration"] = seconds / (20 if tiny else 1)
        encoder += [codec_stage(inputs, outer // merged, **sizes), patch(merged)]
        decoder += [codec_stage(outer // merged, inputs, **sizes), patch(merged)]
        inputs = outer
    quantizer = {"input_dim": outer, "output_dim": outer, "rvq_dim": 16 if tiny else 512}
    return {
        "sampling_rate": 48_000,
        "downsample_rate": 3840,
        "number_channels": 2,
        "causal_transformer_context_duration": 10,
        "encoder_kwargs": encoder,
        "decoder_kwargs": decoder[::-1],
        "quantizer_kwargs": quantizer | {"num_quantizers": 4 if tiny else 16},
    }


def _tokenizer_model():
    """Return a BPE of bytes. Each text gets a space in front, which shows where a prompt was split."""
    model, kinds = ModelProto(), ModelProto.SentencePiece
    model.trainer_spec.model_type, model.trainer_spec.byte_fallback = model.trainer_spec.BPE, True
    model.normalizer_spec.remove_extra_whitespaces = False
    pieces = {"<unk>": kinds.UNKNOWN, "<s>": kinds.CONTROL, "</s>": kinds.CONTROL}
    pieces |= {f"<|{tag}|>": kinds.USER_DEFINED for tag in _TAGS}
    pieces |= {f"<0x{byte:02X}>": kinds.BYTE for byte in range(256)}
    for piece, kind in (pieces | dict.fromkeys(["▁", "o", "oo"], kinds.NORMAL)).items():
        model.pieces.add(piece=piece, type=kind)
    return model.SerializeToString()


def checkpoint(folder, size="tiny", ends=True):
    config = config_of(size)
    weights = scale(
        tensors(shapes_of(config), torch.float32),
        so_that_the_prompt_counts=(r"attn\.c_proj\.weight", 2),
        so_that_a_tied_head_does_not_echo_its_input=("audio_embeddings", 1 / 4),
    )
    # The local transformer's output has a large common component, which steers the choice to stop.
    weights["local_transformer.ln_f.bias"][0] += 4
    weights["transformer.wte.weight"][_IDS["audio_end_token_id"], 0] -= 0.1 if ends else 100
    for n in range(config["n_vq"]):
        weights[f"audio_embeddings.{n}.weight"][:, 0] = 0
        weights[f"audio_lm_heads.{n}.weight"] = weights[f"audio_embeddings.{n}.weight"]
    weights["text_lm_head.weight"] = weights["transformer.wte.weight"]
    folder.mkdir(parents=True, exist_ok=True)
    torch.save(weights, folder / "pytorch_model.bin")
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "tokenizer.model").write_bytes(_tokenizer_model())
    save_codec(folder, codec_config(size))
    return folder
