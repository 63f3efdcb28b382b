"""Finds the files that loading a checkpoint reads, in each layout, and fetches no other weights."""

import glob
import json
import math
from collections.abc import Sequence
from pathlib import Path, PurePosixPath

from safetensors import safe_open

from omnibus_services.hub import Checkpoint, hub_file
from omnibus_services.spec import explain_load_errors

PIPELINE_INDEX = "model_index.json"  # This file lists the components of a diffusers checkpoint.
_SMALL_FILES = ("*.json", "*.txt", "*.jinja", "*.model")  # These are configs and tokenizers.
# With none of these, transformers makes a tokenizer that drops every word.
_VOCABULARIES = ("tokenizer.json", "vocab.json", "tokenizer.model")
_SAVE_ADVICE = "Save the model and its tokenizer with save_pretrained."
# A repository may hold its weights in several forms. These lists have them in the order of preference of
# the libraries that read them. A variant, such as `.fp16`, goes in the braces.
_WEIGHTS = ("model.safetensors", "model.safetensors.index.json")
_COMPONENT_WEIGHTS = (
    "diffusion_pytorch_model.safetensors.index{}.json",
    "diffusion_pytorch_model{}.safetensors",
    "model{}.safetensors",
    "model.safetensors.index{}.json",
    "diffusion_pytorch_model{}.bin",
    "diffusion_pytorch_model.bin.index{}.json",
    "pytorch_model{}.bin",
    "pytorch_model.bin.index{}.json",
)


def checkpoint_file(source: str, filename: str) -> Path:
    """Return a file of a checkpoint, whose source is a folder or a hub id."""
    return Path(source, filename) if Path(source).is_dir() else hub_file(source, filename)


def checkpoint_folder(source: str, *parts: Sequence[str]) -> Path:
    """Return the folder of a transformers checkpoint with its tokenizer.

    Each of `parts` lists the alternative names of one more file that the checkpoint must have.
    """
    checkpoint = Checkpoint(source)
    for name in ("config.json", "tokenizer_config.json"):
        checkpoint.require(name, advice=_SAVE_ADVICE)
    names = _with_shards(checkpoint, checkpoint.require(*_WEIGHTS, advice=_SAVE_ADVICE)[0])
    names += [name for part in parts for name in checkpoint.require(*part)]
    if checkpoint.require(*_VOCABULARIES) == ["vocab.json"]:
        checkpoint.require("merges.txt")
    return checkpoint.fetch(checkpoint.find(*_SMALL_FILES) + names)


def network_folder(source: str, part: str = "") -> Path:
    """Return the folder of a network that has a config and weights, in the checkpoint's subfolder `part`."""
    checkpoint, prefix = Checkpoint(source), f"{part}/" if part else ""
    config = checkpoint.require(f"{prefix}config.json")
    (weights,) = checkpoint.require(*(prefix + name for name in _WEIGHTS))
    return checkpoint.fetch(config + _with_shards(checkpoint, weights)) / part


def checkpoint_files(
    source: str, *patterns: str, config: str = "config.json", optional: Sequence[str] = ()
) -> Path:
    """Return the folder of a checkpoint in a custom layout.

    Each of `patterns` must match a file. `config` is a small file, which fixes the commit.
    """
    checkpoint = Checkpoint(source, config)
    names = [name for pattern in patterns for name in checkpoint.require(pattern)]
    return checkpoint.fetch(names + checkpoint.find(*optional))


def pipeline_folder(source: str, variant: str | None) -> Path:
    """Return the folder of a diffusers checkpoint.

    diffusers' own download would also fetch the copies of the weights for other libraries.
    """
    checkpoint = Checkpoint(source, PIPELINE_INDEX)
    index = json.loads((checkpoint.folder / PIPELINE_INDEX).read_bytes())
    parts = [part for part, entry in index.items() if isinstance(entry, list) and entry[0]]
    checkpoint.fetch_listing()  # Without it, a component that was never downloaded would pass as complete.
    forms = [
        form.format(f".{each}" if each else "") for each in (variant, None) for form in _COMPONENT_WEIGHTS
    ]
    names = []
    for part in map(glob.escape, parts):
        names += checkpoint.find(*(f"{part}/{pattern}" for pattern in _SMALL_FILES))
        if weights := [name for form in forms for name in checkpoint.find(f"{part}/{form}")]:
            names += _with_shards(checkpoint, weights[0])
    return checkpoint.fetch(names)


def weight_files(folder: Path) -> list[Path]:
    single, index = (folder / name for name in _WEIGHTS)
    return [single] if single.exists() or not index.exists() else [folder / name for name in _shards(index)]


def loaded_bytes(file: Path, itemsize: int) -> int:
    """Estimate a file's size in memory. Only safetensors can be counted without being read."""
    if file.suffix != ".safetensors":
        return file.stat().st_size
    with explain_load_errors(file, "weights"), safe_open(file, "numpy") as tensors:
        names = tensors.keys()
        return itemsize * sum(math.prod(tensors.get_slice(name).get_shape()) for name in names)


def has_files(folder: Path, *patterns: str) -> bool:
    return any(any(folder.glob(pattern)) for pattern in patterns)


def _with_shards(checkpoint: Checkpoint, weights: str) -> list[str]:
    """Return the files that hold the tensors of `weights`, which is such a file or an index of shards."""
    if not weights.endswith(".json"):
        return [weights]
    shards = (PurePosixPath(weights).parent / name for name in _shards(checkpoint.fetch([weights]) / weights))
    return [name for shard in shards for name in checkpoint.require(glob.escape(str(shard)))]


def _shards(index: Path) -> list[str]:
    with explain_load_errors(index, "an index of weights"):
        return sorted(set(json.loads(index.read_bytes())["weight_map"].values()))
