"""Loads a diffusers pipeline strictly, and never runs a checkpoint's own code."""

import json
from pathlib import Path
from typing import Any

import diffusers
import transformers
from torch import nn

from omnibus.errors import SetupError
from omnibus_services.checkpoints import PIPELINE_INDEX, has_files, pipeline_folder
from omnibus_services.engine.loading.device import Placement
from omnibus_services.engine.loading.weights import load_network, silence_logging


def load_pipeline(source: str, placement: Placement, variant: str | None) -> Any:
    """Load the pipeline class that the index names. `source` is a folder or a hub id."""
    silence_logging(diffusers, transformers)
    folder = pipeline_folder(source, variant)
    index = json.loads((folder / PIPELINE_INDEX).read_bytes())
    networks = {
        name: load_network(network, folder / name, placement, _variant_in(folder / name, variant))
        for name, entry in index.items()
        if (network := _network_class(entry))
    }
    pipeline = diffusers.DiffusionPipeline.from_pretrained(folder, trust_remote_code=False, **networks)
    for name, component in pipeline.components.items():
        # Without its files, transformers makes a tokenizer that drops every word.
        files = getattr(component, "vocab_files_names", {}).values()
        if files and not has_files(folder / name, "tokenizer.json", *files):
            raise SetupError(f"{folder / name} has no {' or '.join(files)}. Download it again.")
    pipeline.set_progress_bar_config(disable=True)
    return pipeline


def _variant_in(part: Path, variant: str | None) -> str | None:
    """As in diffusers, a part without the variant has its plain weights."""
    if variant and has_files(part, f"*model.{variant}[.-]*"):
        return variant
    if not has_files(part, "*model.safetensors*", "*model.bin*"):
        raise SetupError(
            f"{part} has no plain weights. Set `variant` to what they were saved under, such as fp16."
        )
    return None


def _network_class(entry: Any) -> Any:
    """Return the class that an entry of the index names, if that class has weights."""
    match entry:
        case [str(library), str(name)]:
            libraries = {"diffusers": diffusers, "transformers": transformers}
            found = getattr(libraries.get(library) or getattr(diffusers.pipelines, library, None), name, None)
            return found if isinstance(found, type) and issubclass(found, nn.Module) else None
    return None
