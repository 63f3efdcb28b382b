"""Precomputed voices: a folder of safetensors files and vLLM-Omni's `custom_voice_manifest.json`."""

import json
import logging
import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from numpy.typing import NDArray
from pydantic import AliasChoices, BaseModel, Field
from safetensors import SafetensorError
from safetensors.numpy import load_file

from omnibus.errors import SetupError

MANIFEST = "custom_voice_manifest.json"

Features = TypeVar("Features")
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Profile:
    tensors: dict[str, NDArray[Any]]
    mode: str | None
    ref_text: str | None


class _Manifest(BaseModel):
    schema_version: int = Field(default=1, ge=1, le=1)
    model_type: str
    voices: dict[str, Any]


class _Entry(BaseModel):
    name: str | None = None
    file: str | None = Field(default=None, validation_alias=AliasChoices("file", "filename"))
    mode: str | None = None
    ref_text: str | None = None


def load_profiles(
    folder: Path, model_type: str, validate: Callable[[Profile], Features]
) -> dict[str, Features]:
    """An entry is skipped with a warning if `validate`, the family's own check, raises a ValueError."""
    try:
        manifest = _Manifest.model_validate(json.loads((folder / MANIFEST).read_bytes()))
    except (OSError, ValueError) as error:
        raise SetupError(f"Cannot read {folder / MANIFEST}: {' '.join(str(error).split())}") from None
    if manifest.model_type != model_type:
        log.warning("Skipping %s: it is for %r, not %r.", folder / MANIFEST, manifest.model_type, model_type)
        return {}
    profiles = {}
    for key, fields in manifest.voices.items():
        try:
            entry = _Entry.model_validate(fields)
            path = Path(os.path.normpath(folder / (entry.file or f"{key.lower()}.safetensors")))
            if not path.is_relative_to(os.path.normpath(folder)):
                raise ValueError("its file is outside the folder")
            profiles[entry.name or key] = validate(Profile(load_file(path), entry.mode, entry.ref_text))
        except (OSError, ValueError, TypeError, SafetensorError) as error:
            log.warning("Skipping the precomputed voice %r: %s", key, " ".join(str(error).split()))
    return profiles
