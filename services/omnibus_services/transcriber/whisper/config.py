"""Reads a Whisper checkpoint's settings. The defaults are those of transformers."""

from pathlib import Path
from typing import Literal

from pydantic import BaseModel

from omnibus.errors import SetupError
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
    path = folder / "generation_config.json"
    if not (path.is_file() and b"no_timestamps_token_id" in path.read_bytes()):
        raise SetupError(f"{path} is missing or too old. Copy that of the checkpoint's base model.")
    with explain_load_errors(path, "Whisper's generation config"):
        return config, GenerationConfig.model_validate_json(path.read_bytes())
