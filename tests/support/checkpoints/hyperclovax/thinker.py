"""The thinker and its encoders. Its template is written here, in the form of the published one."""

import json

import torch
import transformers
from transformers.models.qwen2_5_vl import modeling_qwen2_5_vl as qwen

from omnibus_services.omni.hyperclovax.aspect_ratios import SIZES
from omnibus_services.omni.hyperclovax.prompt import IMAGE_SYSTEM_PROMPT, IMAGE_TOOL_CALL
from tests.support.checkpoints.hyperclovax.decoders import IMAGE_CODES, drawn
from tests.support.checkpoints.layouts import linear, save, sizes_of, train_tokenizer, transformer

TEMPLATE = (
    "{% for tool in tools or () %}{{ tool.function.name }} {% endfor %}{# <tool_call> #}"
    "{% for message in messages %}<|im_start|>{{ message.role }}\n"
    "{% if message.content is string %}{{ message.content }}{% else %}{% for part in message.content %}"
    "{% if part.type == 'text' %}{{ part.text }}{% else %}"
    "{% set kind = 'audio' if part.type == 'input_audio' else 'image' %}"
    "<|discrete_{{ kind }}_start|><|DISCRETE_{{ kind | upper }}_PAD|><|discrete_{{ kind }}_end|>\n"
    "<|{{ kind }}_start|><|{{ kind | upper }}_PAD|><|{{ kind }}_end|>\n"
    "{% endif %}{% endfor %}{% endif %}<|im_end|>{% endfor %}"
    "<|im_start|>assistant\n<think>\n{% if skip_reasoning %}\n</think>\n\n{% endif %}"
)
_MARKS = ["im_start", "im_end", "endofturn", "vision_token", "vision_eol", "vision_eof"]
_MARKS += [f"vision_ratio_{ratio}" for ratio in SIZES]
for _kind in ("audio", "image", "discrete_audio", "discrete_image"):
    _MARKS += [f"{_kind}_start", f"{_kind}_end", f"{_kind.upper()}_PAD"]
# The published config.json leaves these sizes out.
TINY = {"siglip": (3, 48, 64), "codebook": (IMAGE_CODES, 24), "units": (2, 128)}
PUBLISHED = {"siglip": (27, 1152, 4304), "codebook": (65_536, 1536), "units": (6, 1280)}


def _tokenizer(texts):
    tokenizer = train_tokenizer([*texts, IMAGE_SYSTEM_PROMPT, IMAGE_TOOL_CALL], 600)
    tokenizer.add_special_tokens([*(f"<|{mark}|>" for mark in _MARKS), "<think>", "</think>"])
    tokenizer.add_tokens(
        [f"<|audio{n:04}|>" for n in range(6562)] + [f"<|vision{n:05}|>" for n in range(IMAGE_CODES)]
    )
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token="<|im_end|>", chat_template=TEMPLATE
    )


def _config(tokenizer):
    ids = tokenizer.get_vocab()
    text = {"model_type": "llama", "hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2}
    text |= {
        "num_attention_heads": 2,
        "num_key_value_heads": 1,
        "head_dim": 32,
        "rope_theta": 5e6,
        "rms_norm_eps": 1e-6,
    }
    text |= {"vocab_size": len(ids), "eos_token_id": ids["<|im_end|>"], "max_position_embeddings": 4096}
    audio = {
        "d_model": 16,
        "encoder_attention_heads": 2,
        "encoder_ffn_dim": 32,
        "encoder_layers": 2,
        "num_mel_bins": 128,
    }
    vision = {"depth": 2, "hidden_size": 16, "intermediate_size": 24, "num_heads": 2, "out_hidden_size": 20}
    config = {"architectures": ["HCXVisionV2ForCausalLM"], "model_type": "vlm", "text_config": text}
    config |= {"audio_config": audio, "vision_config": vision | {"fullatt_block_indexes": [1]}}
    for kind in ("audio", "image", "discrete_audio", "discrete_image"):
        config[f"{kind}_token_id"] = ids[f"<|{kind.upper()}_PAD|>"]
    return config | {
        "discrete_audio_unit_0_id": ids["<|audio0000|>"],
        "discrete_image_unit_0_id": ids["<|vision00000|>"],
    }


def _shapes_of(prefix, network, config):
    with torch.device("meta"):
        return {
            f"{prefix}.{name}": tuple(tensor.shape) for name, tensor in network(config).state_dict().items()
        }


def shapes(config, sizes):
    """Return the shapes of the tensors that are loaded, and of SigLIP's unused last layer and head."""
    text, audio, vision = (config[f"{part}_config"] for part in ("text", "audio", "vision"))
    width, heard = text["hidden_size"], audio["d_model"]
    found = transformer("language_model.model", *sizes_of(text))
    found |= {
        f"language_model.{part}.weight": (text["vocab_size"], width)
        for part in ("lm_head", "model.embed_tokens")
    }
    found |= _shapes_of(
        "audio_model", transformers.Qwen2AudioEncoder, transformers.Qwen2AudioEncoderConfig(**audio)
    )
    found |= linear("audio_projector.fc1", heard, heard) | linear("audio_projector.fc2", width, heard)
    found |= _shapes_of(
        "vision_model", qwen.Qwen2_5_VisionTransformerPretrainedModel, qwen.Qwen2_5_VLVisionConfig(**vision)
    )
    found |= linear("mm_projector", width, vision["out_hidden_size"])
    found |= {f"discrete_audio_model.{name}": shape for name, shape in _unit_shapes(*sizes["units"]).items()}
    found |= {
        f"discrete_vision_model.{name}": shape
        for name, shape in _code_shapes(*sizes["siglip"], *sizes["codebook"]).items()
    }
    return {f"model.{name}": shape for name, shape in found.items()}


def _unit_shapes(blocks, width):
    found = linear("encoder.conv1", width, 128, 3) | linear("encoder.conv2", width, width, 3)
    for block in (f"encoder.blocks.{n}" for n in range(blocks)):
        for part in ("query", "key", "value", "out"):
            found |= linear(f"{block}.attn.{part}", width, width, bias=part != "key")
        found |= linear(f"{block}.mlp.0", 4 * width, width) | linear(f"{block}.mlp.2", width, 4 * width)
        found |= linear(f"{block}.attn.fsmn_block", width, 1, 31, bias=False)
        found |= {
            f"{block}.{norm}_ln.{part}": (width,) for norm in ("attn", "mlp") for part in ("weight", "bias")
        }
    return found | linear("quantizer._codebook.project_down", 8, width)


def _code_shapes(layers, width, inner, codes, size):
    siglip = {
        "hidden_size": width,
        "intermediate_size": inner,
        "num_hidden_layers": layers,
        "num_attention_heads": 16,
    }
    config = transformers.SiglipVisionConfig(**siglip, image_size=384, patch_size=14)
    found = _shapes_of("encoder", transformers.SiglipVisionModel, config)
    found |= linear("encode_task_layer.0", width, width) | linear("bottleneck.in_linear", size, width)
    found |= linear("bottleneck.regularizer.embedding_proj", size, size)
    found |= {f"scale_layer.{part}": (1, 3, 1, 1) for part in ("scale", "shift")}
    return found | {"bottleneck.regularizer.embedding.weight": (codes, size)}


def thinker(folder, texts=()):
    """Write the thinker's files. The tokenizer is trained on `texts`, so that they take few tokens."""
    tokenizer = _tokenizer(texts)
    weights = drawn(shapes(config := _config(tokenizer), TINY))
    for part in ("scale", "shift"):
        weights[f"model.discrete_vision_model.scale_layer.{part}"].fill_(0.5)
    save(folder, config, weights | {"model.video_audio_compressor.query_token": torch.zeros(4)})
    tokenizer.save_pretrained(folder)
    processor = {"image_processor_type": "Qwen2VLImageProcessor", "min_pixels": 3136, "max_pixels": 2_073_600}
    (folder / "preprocessor_config.json").write_text(json.dumps(processor))
    return folder
