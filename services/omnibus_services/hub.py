"""Fetches model files from the Hugging Face hub."""

import json
import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import product
from pathlib import Path
from typing import Any

import huggingface_hub as hf  # Its names load lazily, and most commands use none of them.
from tqdm import tqdm

from omnibus.errors import SetupError
from omnibus_services.spec import explain_load_errors

PIPELINE_INDEX = "model_index.json"  # This file lists the components of a diffusers checkpoint.
SMALL_FILES = ("*.json", "*.txt", "*.jinja", "*.model")  # These are configs and tokenizers.
_WEIGHTS = "model.safetensors"
# With none of these, transformers makes a tokenizer that drops every word.
_VOCABULARIES = ("tokenizer.json", "vocab.json", "tokenizer.model")
# These patterns leave out a transformers checkpoint's code, pickles and copies in subfolders.
_CHECKPOINT = (*SMALL_FILES, _WEIGHTS, "model-*.safetensors")

log = logging.getLogger(__name__)


class NoSuchFileError(SetupError):
    """The repository exists, but the file does not."""


def cached_file(repository: str, filename: str) -> Path | None:
    cached = hf.try_to_load_from_cache(repository, filename)
    return Path(cached) if isinstance(cached, str) else None


def hub_file(repository: str, filename: str) -> Path:
    """Return the path of a hub file, downloading it only if it is not cached."""
    if cached := cached_file(repository, filename):
        return cached
    with _explain_download_errors(repository, filename):
        # This fails at once, whereas the download would log retries for half a minute.
        hf.get_hf_file_metadata(hf.hf_hub_url(repository, filename))
        log.info("Downloading %s from %s", filename, repository)
        # The hub's own progress bar is hidden without a terminal, as in a container's log.
        return Path(hf.hf_hub_download(repository, filename, tqdm_class=tqdm))


def checkpoint_file(source: str, filename: str) -> Path:
    """Return a file of a checkpoint, whose source is a folder or a hub id."""
    return Path(source, filename) if Path(source).is_dir() else hub_file(source, filename)


def checkpoint_folder(source: str, *parts: Sequence[str]) -> Path:
    """Return the folder of a transformers checkpoint. A complete one on disk needs no network.

    Each of `parts` lists the alternative names of one more file that the checkpoint must have.
    """
    if Path(source).is_dir():
        return _check_checkpoint(Path(source), parts)
    names = [name for part in parts for name in part]
    return _download_snapshot(
        source,
        lambda folder: _check_checkpoint(Path(folder), parts),
        allow_patterns=[*_CHECKPOINT, *names],
        ignore_patterns=[] if any("/" in name for name in names) else ["*/*"],
    )


def checkpoint_part(source: str, part: str, *needed: str) -> Path:
    """Return a checkpoint's subfolder, with its configs and safetensors. Each `needed` glob must match."""

    def check_complete(checkpoint: str) -> Path:
        for pattern in needed:
            if not any(Path(checkpoint, part).glob(pattern)):
                raise SetupError(f"{Path(checkpoint, part)} has no {pattern}. Download it again.")
        return Path(checkpoint, part)

    if Path(source).is_dir():
        return check_complete(source)
    return _download_snapshot(
        source, check_complete, allow_patterns=[f"{part}/*.json", f"{part}/*.safetensors"]
    )


def checkpoint_files(source: str, *patterns: str) -> Path:
    """Return the folder of a checkpoint in a custom layout.

    Each glob must match a file. The first must be the exact name of a small file, which fixes the commit.
    """

    def check_complete(folder: str) -> Path:
        for pattern in patterns:
            if not has_files(Path(folder), pattern):
                raise SetupError(f"{folder} has no {pattern}. Download it again.")
        return Path(folder)

    return (
        check_complete(source)
        if Path(source).is_dir()
        else _download_snapshot(source, check_complete, patterns[0], allow_patterns=patterns)
    )


def pipeline_folder(source: str, variant: str | None) -> Path:
    """Return the folder of a diffusers checkpoint.

    diffusers' own download would also fetch the copies of the weights for other libraries.
    """
    if Path(source).is_dir():
        return Path(source)
    with explain_load_errors(path := hub_file(source, PIPELINE_INDEX), "a diffusers pipeline"):
        parts = [
            part
            for part, entry in json.loads(path.read_bytes()).items()
            if isinstance(entry, list) and entry[0]
        ]
    # The folder is named after the index's commit, from which the components must also come.
    folder = path.parent

    def download(patterns: list[str]) -> None:
        with suppress(OSError, hf.errors.CachedRepoTreeNotFoundError):
            # Without a cached file listing, any folder would pass as complete.
            hf.get_cached_repo_tree(source, revision=folder.name)
            hf.snapshot_download(source, revision=folder.name, allow_patterns=patterns, local_files_only=True)
            return
        with _explain_download_errors(source, "the weights"):
            hf.snapshot_download(source, revision=folder.name, allow_patterns=patterns, tqdm_class=tqdm)

    patterns = [PIPELINE_INDEX, *(f"{part}/{file}" for part in parts for file in SMALL_FILES)]
    download(patterns)
    # Only the components that have weights have a config.json.
    without_weights = [part for part in parts if (folder / part / "config.json").exists()]
    stems = [f"*model.{variant}", "*model"] if variant else ["*model"]
    # Each component takes the first of these kinds of file that it has.
    for stem, suffix in product(stems, ("safetensors", "bin")):
        files = (f"{stem}.{suffix}", f"{stem}-*-of-?????.{suffix}")
        download(patterns := patterns + [f"{part}/{file}" for part in without_weights for file in files])
        if not (
            without_weights := [part for part in without_weights if not has_files(folder / part, *files)]
        ):
            break
    return folder


def has_files(folder: Path, *patterns: str) -> bool:
    return any(any(folder.glob(pattern)) for pattern in patterns)


def _download_snapshot(
    source: str, check_complete: Callable[[str], Path], config: str = "config.json", **filters: Any
) -> Path:
    with suppress(OSError, SetupError):
        return check_complete(hf.snapshot_download(source, local_files_only=True, **filters))
    # The other files come from the commit of the config, which may be cached. A mirror's listing can lag.
    commit = hub_file(source, config).parent.name
    with _explain_download_errors(source, "the weights"):
        hf.get_hf_file_metadata(hf.hf_hub_url(source, config))  # This fails at once, as in `hub_file`.
        log.info("Downloading %s", source)
        folder = hf.snapshot_download(source, revision=commit, tqdm_class=tqdm, **filters)
    return check_complete(folder)


def weight_files(folder: Path) -> list[Path]:
    if not (index := folder / f"{_WEIGHTS}.index.json").exists() or (folder / _WEIGHTS).exists():
        return [folder / _WEIGHTS]
    with explain_load_errors(index, "an index of weights"):
        return [folder / name for name in sorted(set(json.loads(index.read_bytes())["weight_map"].values()))]


def _check_checkpoint(folder: Path, parts: Sequence[Sequence[str]]) -> Path:
    for path in (folder / "config.json", folder / "tokenizer_config.json", *weight_files(folder)):
        if not path.is_file():
            raise SetupError(
                f"{folder} has no {path.name}. Save the model and its tokenizer with save_pretrained."
            )
    for names in (*parts, _VOCABULARIES):
        if not any((folder / name).is_file() for name in names):
            raise SetupError(f"{folder} has no {' or '.join(names)}. Download it again.")
    return folder


@contextmanager
def _explain_download_errors(repository: str, what: str) -> Iterator[None]:
    from huggingface_hub.errors import GatedRepoError, RemoteEntryNotFoundError

    try:
        yield
    except RemoteEntryNotFoundError:
        raise NoSuchFileError(f"{repository} has no {what}; check the name.") from None
    except GatedRepoError:
        raise SetupError(
            f"{repository} is gated. Accept its terms at https://huggingface.co/{repository}, then set "
            "HF_TOKEN to a token of that account from https://huggingface.co/settings/tokens."
        ) from None
    except Exception as error:  # The hub's client does not wrap its transport's errors.
        cause = str(error.__cause__ or error).strip().partition("\n")[0].rstrip(".")
        raise SetupError(
            f"Cannot download {what} from {repository}; check the name and the network ({cause})."
        ) from None
