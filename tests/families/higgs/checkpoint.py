"""Higgs Audio checkpoints with random weights."""

import torch
from transformers import (
    HiggsAudioV2Config,
    HiggsAudioV2ForConditionalGeneration,
    HiggsAudioV2TokenizerConfig,
    XcodecModel,
)

from tests.support.checkpoints.layouts import backbone, linear, qwen, save, save_tokenizer, scale, tensors

AUDIO = "tied.embedding.modality_embeddings.0"
_V2_TAGS = "scene_desc_start scene_desc_end begin_of_text start_header_id end_header_id eot_id"
_V2_TAGS += " audio_out_bos audio_eos AUDIO_OUT reserved_special_token_6"
_V2_IDS = [f"{name}_token_id" for name in ("pad", "eos", "audio", "audio_bos", "audio_delay")]
_V3_TAGS = "endoftext tts ref_text ref_audio text audio emotion:anger"


def codec_config(size):
    acoustics = {
        "model_type": "dac",
        "encoder_hidden_size": 64,
        "decoder_hidden_size": 1024,
        "hidden_size": 256,
    }
    acoustics |= dict.fromkeys(("downsampling_ratios", "upsampling_ratios"), (8, 5, 4, 2, 3))
    semantic = {"model_type": "hubert", "mask_time_prob": 0.0}
    if size == "tiny":
        acoustics |= {"encoder_hidden_size": 2, "decoder_hidden_size": 128, "hidden_size": 16}
        semantic |= {
            "hidden_size": 64,
            "num_hidden_layers": 2,
            "num_attention_heads": 1,
            "intermediate_size": 32,
            "conv_dim": [8] * 7,
        }
    return HiggsAudioV2TokenizerConfig(
        target_bandwidths=[0.5, 1, 1.5, 2],
        acoustic_model_config=acoustics,
        semantic_model_config=semantic,
        codebook_dim=8 if size == "tiny" else 64,
    )


def _shapes(build):
    with torch.device("meta"):
        return {name: tuple(tensor.shape) for name, tensor in build().state_dict().items()}


def codec_shapes(size):
    """Return XCodec's shapes, with a projection before and after each codebook."""
    config = codec_config(size)
    shapes = _shapes(lambda: XcodecModel(config))
    for name in (f"quantizer.quantizers.{n}" for n in range(8)):
        shapes |= linear(f"{name}.project_in", config.codebook_dim, config.hidden_size)
        shapes |= linear(f"{name}.project_out", config.hidden_size, config.codebook_dim)
    return shapes


def _codec(size):
    return scale(
        tensors(codec_shapes(size), torch.float32),
        tame=(r"res_unit\d\.conv2\.weight", 1 / 4),
        spread_thin=(r"conv_t1\.weight", 2),
        into_the_range_of_sound=(r"acoustic_decoder\.conv2", 1 / 128),
    )


def _steer(head, ends):
    """As in a trained model, let only the first codebook emit a special code, and only the end code."""
    codebooks = head.view(8, 1026, -1)
    codebooks[:, 1024], codebooks[1:, 1025] = 0, 0
    codebooks[0, 1025] *= ends


def v2_config(size):
    if size == "real":
        return HiggsAudioV2Config(codebook_size=1026)
    sizes = backbone("llama", size, 28, 3072, 8192, 24, 8, 128)
    kept = {key: value for key, value in sizes.items() if key not in ("model_type", "rope_theta")}
    return HiggsAudioV2Config(codebook_size=1026, **dict.fromkeys(_V2_IDS, 0), **kept)


def v2_shapes(config):
    return _shapes(lambda: HiggsAudioV2ForConditionalGeneration(config, use_text_head=True))


def v2_checkpoint(folder, size="tiny", ends=True):
    folder.mkdir(parents=True, exist_ok=True)
    config = v2_config(size)
    (
        *_,
        config.eos_token_id,
        config.audio_bos_token_id,
        _,
        config.audio_token_id,
        config.audio_delay_token_id,
    ) = save_tokenizer(folder, [f"<|{tag}|>" for tag in _V2_TAGS.split()]).values()
    weights = tensors(v2_shapes(config), torch.bfloat16)
    _steer(weights["audio_lm_head.weight"], 1.5 * ends)
    save(folder, config.to_dict(), weights)
    save(folder / "audio_tokenizer", codec_config(size).to_dict(), _codec(size))
    return folder


def v3_config(size):
    text = backbone("qwen3", size, 36, 2560, 9728, 32, 8, 128)
    return {
        "model_type": "higgs_multimodal_qwen3",
        "text_config": text,
        "audio_encoder_config": {"num_codebooks": 8, "vocab_size": 1026},
    }


def v3_shapes(config):
    shapes = qwen("body", config["text_config"])
    shapes["tied.embedding.text_embedding.weight"] = shapes.pop("body.embed_tokens.weight")
    return shapes | {f"{AUDIO}.embedding.weight": (8 * 1026, config["text_config"]["hidden_size"])}


def v3_checkpoint(folder, size="tiny", ends=True):
    config = v3_config(size)
    # A head that is tied to the embeddings would otherwise only repeat its input.
    weights = scale(tensors(v3_shapes(config), torch.bfloat16), tied=(AUDIO, 1 / 8))
    _steer(weights[f"{AUDIO}.embedding.weight"], ends)
    save(folder, config, weights | {f"{AUDIO}.model.{name}": tensor for name, tensor in _codec(size).items()})
    codec_config(size).save_pretrained(folder / "codec_config")  # Only the reference reads this.
    save_tokenizer(folder, [f"<|{tag}|>" for tag in _V3_TAGS.split()])
    return folder
