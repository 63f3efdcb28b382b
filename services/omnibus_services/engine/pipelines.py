"""Loads a diffusers pipeline strictly, and never runs a checkpoint's own code."""

import json
from itertools import product
from pathlib import Path
from typing import Any

import diffusers
import transformers
from huggingface_hub import snapshot_download
from torch import nn
from tqdm import tqdm

from omnibus.errors import SetupError
from omnibus_services.engine.devices import Placement
from omnibus_services.engine.weights import load_network, quieten
from omnibus_services.hub import PIPELINE_INDEX, SMALL_FILES, downloading, hub_file
from omnibus_services.spec import loading


def load_pipeline(source: str, placement: Placement, variant: str | None) -> Any:
    """Of the class that its index names. `source` is a folder or a hub id."""
    quieten(diffusers, transformers)
    folder = Path(source) if Path(source).is_dir() else _download(source, variant)
    with loading(folder / PIPELINE_INDEX, "a diffusers pipeline"):
        index = json.loads((folder / PIPELINE_INDEX).read_bytes())
        networks = {
            name: load_network(network, folder / name, placement, _variant_in(folder / name, variant))
            for name, entry in index.items()
            if (network := _network_class(entry))
        }
        pipeline = diffusers.DiffusionPipeline.from_pretrained(folder, trust_remote_code=False, **networks)
    pipeline.set_progress_bar_config(disable=True)
    return pipeline


def _download(source: str, variant: str | None) -> Path:
    """diffusers' own download would also take the copies for other libraries, of gigabytes each."""
    with loading(path := hub_file(source, PIPELINE_INDEX), "a diffusers pipeline"):
        index = json.loads(path.read_bytes())
    commit = path.parent.name  # the parts must be those that this index names
    patterns = [PIPELINE_INDEX, *(f"{part}/{file}" for part in index for file in SMALL_FILES)]
    lacking = [part for part, entry in index.items() if _network_class(entry)]
    stems = [f"*model.{variant}", "*model"] if variant else ["*model"]
    for stem, suffix in product(stems, ("safetensors", "bin")):  # each part takes the first that it has
        files = (f"{stem}.{suffix}", f"{stem}-*-of-?????.{suffix}")
        patterns += [f"{part}/{file}" for part in lacking for file in files]
        with downloading(source, "the weights"):
            folder = Path(
                snapshot_download(source, revision=commit, allow_patterns=patterns, tqdm_class=tqdm)
            )
        if not (lacking := [part for part in lacking if not _has(folder / part, *files)]):
            break
    return folder


def _variant_in(part: Path, variant: str | None) -> str | None:
    """As in diffusers, a part without the variant has its plain weights."""
    if variant and _has(part, f"*model.{variant}[.-]*"):
        return variant
    if not _has(part, "*model.safetensors*", "*model.bin*"):
        raise SetupError(
            f"{part} has no plain weights. Set `variant` to what they were saved under, such as fp16."
        )
    return None


def _has(folder: Path, *patterns: str) -> bool:
    return any(any(folder.glob(pattern)) for pattern in patterns)


def _network_class(entry: Any) -> Any:
    """The class that an entry of the index names, if it is one with weights."""
    match entry:
        case [str(library), str(name)]:
            libraries = {"diffusers": diffusers, "transformers": transformers}
            found = getattr(libraries.get(library) or getattr(diffusers.pipelines, library, None), name, None)
            return found if isinstance(found, type) and issubclass(found, nn.Module) else None
    return None
