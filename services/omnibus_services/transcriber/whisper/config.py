"""Reads a Whisper checkpoint's settings. The defaults are those of transformers."""

import json
from pathlib import Path
from typing import Literal

from pydantic import BaseModel

from omnibus.errors import SetupError
from omnibus_services.engine.loading.device import Placement
from omnibus_services.engine.loading.weights import Weights, check_shapes
from omnibus_services.spec import explain_load_errors


class ModelConfig(BaseModel):
    vocab_size: int = 51865
    num_mel_bins: int = 80
    d_model: int = 384
    encoder_layers: int = 4
    encoder_attention_heads: int = 6
    decoder_layers: int = 4
    decoder_attention_heads: int = 6
    max_source_positions: Literal[1500] = 1500  # A window has this many frames.
    max_target_positions: int = 448
    activation_function: Literal["gelu"] = "gelu"


class GenerationConfig(BaseModel):
    decoder_start_token_id: int
    eos_token_id: int | list[int]
    no_timestamps_token_id: int
    is_multilingual: bool = True
    lang_to_id: dict[str, int] = {}
    task_to_id: dict[str, int] = {}
    suppress_tokens: list[int] | None = None
    begin_suppress_tokens: list[int] | None = None
    alignment_heads: list[list[int]] | None = None


def read_configs(folder: Path) -> tuple[ModelConfig, GenerationConfig]:
    with explain_load_errors(path := folder / "config.json", "Whisper's config"):
        config = ModelConfig.model_validate_json(path.read_bytes())
    with explain_load_errors(path := folder / "generation_config.json", "Whisper's generation config"):
        settings = json.loads(path.read_bytes()) if path.is_file() else {}
        languages = ["lang_to_id", "task_to_id"] if settings.get("is_multilingual", True) else []
        if not all(key in settings for key in ["no_timestamps_token_id", *languages]):
            raise SetupError(f"{path} is missing or too old. Copy that of the checkpoint's base model.")
        return config, GenerationConfig.model_validate(settings)


def open_weights(folder: Path, placement: Placement, config: ModelConfig) -> Weights:
    """Name the tensors without their prefix, and check the sizes that the config gives too."""
    weights = Weights(folder, placement)
    weights.rename({r"^model\.": ""})
    table = "proj_out.weight" if "proj_out.weight" in weights else "decoder.embed_tokens.weight"
    shapes = {
        table: (config.vocab_size, config.d_model),
        "encoder.conv1.weight": (config.d_model, config.num_mel_bins, 3),
        "decoder.embed_positions.weight": (config.max_target_positions, config.d_model),
    }
    check_shapes(
        {"mismatched_keys": [[name] for name in shapes if weights.shape(name) != shapes[name]]}, folder
    )
    return weights
