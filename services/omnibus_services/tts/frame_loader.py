"""Loads a frame model's adapter and its precomputed voices."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import torch
import transformers
from numpy.typing import NDArray
from safetensors.torch import load_file

from omnibus.protocol.subjects import model_token
from omnibus_services.engine.loading.device import choose_placement
from omnibus_services.engine.loading.weights import silence_logging
from omnibus_services.spec import ModelSpec
from omnibus_services.tts.frame_adapter import FrameAdapter
from omnibus_services.tts.frame_options import FrameOptions, ProfileOptions
from omnibus_services.tts.profiles import Profile, load_profiles
from omnibus_services.voices.voice import Voice

Adapter = TypeVar("Adapter", bound=FrameAdapter)


def load_frame_adapter(
    kind: Callable[..., Adapter], spec: ModelSpec, folder: Path, options: type[FrameOptions]
) -> Adapter:
    """Build and warm up an adapter, whose constructor takes a name, a folder, a placement and options."""
    silence_logging(transformers)
    adapter = kind(
        spec.source,
        folder,
        choose_placement(spec, gpu_dtype=torch.bfloat16),
        options.model_validate(spec.options),
    )
    adapter.served_name = model_token(spec.name)
    adapter.warm_up(Voice(next(iter(adapter.capabilities.supported_speakers), None)))
    return adapter


def load_precomputed_voices(
    options: ProfileOptions, model_type: str, validate: Callable[[Profile], Voice]
) -> dict[str, Voice]:
    # NumPy has no bfloat16, so torch reads the file.
    def read(path: Path) -> dict[str, NDArray[Any]]:
        return {name: tensor.float().numpy() for name, tensor in load_file(path).items()}

    folder = options.custom_voice_dir
    return load_profiles(folder, model_type, validate, read) if folder else {}
