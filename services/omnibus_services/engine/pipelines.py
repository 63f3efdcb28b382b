"""Loads a diffusers pipeline strictly, and never runs a checkpoint's own code."""

import json
import logging
from pathlib import Path
from typing import Any

import diffusers
import transformers
from huggingface_hub import snapshot_download
from torch import nn

from omnibus_services.engine.devices import Placement
from omnibus_services.engine.weights import load_network, quieten
from omnibus_services.hub import PIPELINE_INDEX, SMALL_FILES, downloading, hub_file
from omnibus_services.spec import loading

log = logging.getLogger(__name__)


def load_pipeline(kind: Any, source: str, placement: Placement, variant: str | None) -> Any:
    """`kind` is the pipeline's class, and `source` a folder or a hub id."""
    quieten(diffusers, transformers)
    folder = Path(source) if Path(source).is_dir() else _download(source, variant)
    with loading(folder / PIPELINE_INDEX, "a diffusers pipeline"):
        index = json.loads((folder / PIPELINE_INDEX).read_bytes())
        networks = {
            name: load_network(network, folder / name, placement, variant)
            for name, entry in index.items()
            if (network := _network_class(entry))
        }
        pipeline = kind.from_pretrained(folder, **networks)
    pipeline.set_progress_bar_config(disable=True)
    return pipeline


def _download(source: str, variant: str | None) -> Path:
    """diffusers' own download would also take the copies for other libraries, of gigabytes each."""
    log.info("Loading %s. A first start downloads it, which takes a while.", source)
    with loading(path := hub_file(source, PIPELINE_INDEX), "a diffusers pipeline"):
        index = json.loads(path.read_bytes())
    stem = f"*model.{variant}" if variant else "*model"
    patterns = [PIPELINE_INDEX, *(f"{part}/{file}" for part in index for file in SMALL_FILES)]
    lacking = [part for part, entry in index.items() if _network_class(entry)]
    for suffix in ("safetensors", "bin"):  # older checkpoints have only the latter
        files = (f"{stem}.{suffix}", f"{stem}-*-of-?????.{suffix}")
        patterns += [f"{part}/{file}" for part in lacking for file in files]
        with downloading(source, "the weights"):
            folder = Path(snapshot_download(source, allow_patterns=patterns))
        if not (lacking := [part for part in lacking if not any(folder.glob(f"{part}/*.{suffix}"))]):
            break
    return folder


def _network_class(entry: Any) -> Any:
    """The class that an entry of the index names, if it is one with weights."""
    match entry:
        case [str(library), str(name)]:
            libraries = {"diffusers": diffusers, "transformers": transformers}
            found = getattr(libraries.get(library) or getattr(diffusers.pipelines, library, None), name, None)
            return found if isinstance(found, type) and issubclass(found, nn.Module) else None
    return None
