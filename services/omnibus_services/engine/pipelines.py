"""Loads a diffusers pipeline strictly, and never runs a checkpoint's own code."""

import json
import logging
from pathlib import Path
from typing import Any

import diffusers
import transformers
from torch import nn

from omnibus_services.engine.devices import Placement
from omnibus_services.engine.weights import load_network, quieten
from omnibus_services.hub import PIPELINE_INDEX, downloading
from omnibus_services.spec import loading

log = logging.getLogger(__name__)


def load_pipeline(kind: Any, source: str, placement: Placement, variant: str | None) -> Any:
    """`kind` is the pipeline's class, and `source` a folder or a hub id."""
    quieten(diffusers, transformers)
    folder = Path(source)
    if not folder.is_dir():
        log.info("Loading %s. A first start downloads it, which takes a while.", source)
        with downloading(source, "the weights"):
            folder = Path(diffusers.DiffusionPipeline.download(source, variant=variant))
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


def _network_class(entry: Any) -> Any:
    """The class that an entry of the index names, if it is one with weights."""
    match entry:
        case [str(library), str(name)]:
            libraries = {"diffusers": diffusers, "transformers": transformers}
            found = getattr(libraries.get(library) or getattr(diffusers.pipelines, library, None), name, None)
            return found if isinstance(found, type) and issubclass(found, nn.Module) else None
    return None
