"""Loads precomputed voices: a folder of safetensors files and vLLM-Omni's `custom_voice_manifest.json`."""

import json
import logging
import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray
from pydantic import AliasChoices, BaseModel, Field
from safetensors import SafetensorError
from safetensors.numpy import load_file

from omnibus.errors import SetupError
from omnibus_services.voices.voice import MAX_ABS_VALUE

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
    ref_text: str | None = Field(default=None, validation_alias=AliasChoices("ref_text", "prompt_text"))


def load_profiles(
    folder: Path,
    model_type: str,
    validate: Callable[[Profile], Features],
    read: Callable[[Path], dict[str, NDArray[Any]]] = load_file,
) -> dict[str, Features]:
    """Load a folder's voices. If `validate` raises a ValueError, that voice is skipped with a warning."""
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
            profiles[entry.name or key] = validate(Profile(read(path), entry.mode, entry.ref_text))
        except (OSError, ValueError, TypeError, SafetensorError) as error:
            log.warning("Skipping the precomputed voice %r: %s", key, " ".join(str(error).split()))
    return profiles


def validate_tensor(profile: Profile, name: str, *shape: int, rows: int | None = None) -> NDArray[np.float32]:
    """Check the shape and the values of one of a profile's tensors, and return it as [rows, *shape]."""
    if (tensor := profile.tensors.get(name)) is None:
        raise ValueError(f"it has no {name}")
    if (
        tensor.shape[-len(shape) :] != shape
        or not tensor.size
        or rows not in (None, tensor.size // np.prod(shape))
    ):
        raise ValueError(f"its {name} has the shape {list(tensor.shape)}, not {[rows or 'n', *shape]}")
    if not (np.abs(tensor) <= MAX_ABS_VALUE).all():
        raise ValueError(f"its {name} has values that are not finite, or beyond ±{MAX_ABS_VALUE:,}")
    return tensor.astype(np.float32).reshape(-1, *shape)
