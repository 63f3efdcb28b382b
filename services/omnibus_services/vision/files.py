"""Finds a checkpoint and its LoRAs on disk, or downloads them."""

from pathlib import Path

from pydantic import BaseModel, Field

from omnibus.errors import SetupError
from omnibus_services.checkpoints import pipeline_folder
from omnibus_services.hub import hub_file
from omnibus_services.spec import ModelSpec

LORA_FILE = "pytorch_lora_weights.safetensors"  # diffusers saves a LoRA under this name.


class Options(BaseModel):
    # Each name maps to a file, a folder, a hub id, or a hub id followed by a file in it.
    loras: dict[str, str] = {}
    max_pixels: int = Field(default=2048 * 2048, ge=1)  # This limit applies to each image.
    variant: str | None = None


def fetch(spec: ModelSpec) -> dict[str, Path]:
    """Download the checkpoint and the LoRAs, and return each LoRA's file by name."""
    options = Options(**spec.options)
    loras = {name: _lora_file(name, source) for name, source in options.loras.items()}
    pipeline_folder(spec.source, options.variant)
    return loras


def _lora_file(name: str, source: str) -> Path:
    path = Path(source, LORA_FILE) if Path(source).is_dir() else Path(source)
    if path.is_file():
        return path
    match source.split("/", 2):
        case [owner, repository, *file] if owner.strip(".~") and not repository.endswith(".safetensors"):
            return hub_file(f"{owner}/{repository}", file[0] if file else LORA_FILE)
    raise SetupError(f"The LoRA {name!r}: there is no file {path}.")
