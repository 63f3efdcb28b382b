"""Model files from the Hugging Face hub."""

import json
import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import product
from pathlib import Path
from typing import Any

import huggingface_hub as hf  # each name in it is loaded on first use, which most commands never make
from tqdm import tqdm

from omnibus.errors import SetupError
from omnibus_services.spec import loading

PIPELINE_INDEX = "model_index.json"  # names the parts of a checkpoint that diffusers saved
SMALL_FILES = ("*.json", "*.txt", "*.jinja", "*.model")  # settings and tokenizers
_WEIGHTS = "model.safetensors"
# With none of these, transformers makes a tokenizer that drops every word.
_VOCABULARIES = ("tokenizer.json", "vocab.json", "tokenizer.model")
# Of a checkpoint that transformers saved: no code, no pickles, and no second copy in a subfolder.
_CHECKPOINT = (*SMALL_FILES, _WEIGHTS, "model-*.safetensors")

log = logging.getLogger(__name__)


class NoSuchFileError(SetupError):
    """The repository is there, and the file is not."""


def cached_file(repository: str, filename: str) -> Path | None:
    cached = hf.try_to_load_from_cache(repository, filename)
    return Path(cached) if isinstance(cached, str) else None


def hub_file(repository: str, filename: str) -> Path:
    """A file that is on disk is used as it is, so that a start needs no network."""
    if cached := cached_file(repository, filename):
        return cached
    with downloading(repository, filename):
        # This fails at once, where the download would retry aloud for half a minute.
        hf.get_hf_file_metadata(hf.hf_hub_url(repository, filename))
        log.info("Downloading %s from %s", filename, repository)
        # The hub's own bar hides itself from logs, which is where a container shows its start.
        return Path(hf.hf_hub_download(repository, filename, tqdm_class=tqdm))


def checkpoint_file(source: str, filename: str) -> Path:
    """A file of a checkpoint that is a folder or a hub id."""
    return Path(source, filename) if Path(source).is_dir() else hub_file(source, filename)


def checkpoint_folder(source: str, *parts: Sequence[str]) -> Path:
    """A checkpoint that transformers saved, from a folder or a hub id. A whole one needs no network.

    Each of `parts` is a further file that it must have, under any of the names given.
    """
    if Path(source).is_dir():
        return _whole(Path(source), parts)
    names = [name for part in parts for name in part]
    return _snapshot(
        source,
        lambda folder: _whole(Path(folder), parts),
        allow_patterns=[*_CHECKPOINT, *names],
        ignore_patterns=[] if any("/" in name for name in names) else ["*/*"],
    )


def checkpoint_part(source: str, part: str, *needed: str) -> Path:
    """The settings and safetensors under one folder of a checkpoint. `needed` are globs in that folder."""

    def whole(checkpoint: str) -> Path:
        for pattern in needed:
            if not any(Path(checkpoint, part).glob(pattern)):
                raise SetupError(f"{Path(checkpoint, part)} has no {pattern}. Download it again.")
        return Path(checkpoint, part)

    if Path(source).is_dir():
        return whole(source)
    return _snapshot(source, whole, allow_patterns=[f"{part}/*.json", f"{part}/*.safetensors"])


def checkpoint_files(source: str, *patterns: str) -> Path:
    """A checkpoint in a layout of its own. Each glob must match, and the first is a small file's name."""

    def whole(folder: str) -> Path:
        for pattern in patterns:
            if not has_files(Path(folder), pattern):
                raise SetupError(f"{folder} has no {pattern}. Download it again.")
        return Path(folder)

    return (
        whole(source)
        if Path(source).is_dir()
        else _snapshot(source, whole, patterns[0], allow_patterns=patterns)
    )


def pipeline_folder(source: str, variant: str | None) -> Path:
    """A checkpoint that diffusers saved. Its own download would also take the copies for other libraries."""
    if Path(source).is_dir():
        return Path(source)
    with loading(path := hub_file(source, PIPELINE_INDEX), "a diffusers pipeline"):
        parts = [
            part
            for part, entry in json.loads(path.read_bytes()).items()
            if isinstance(entry, list) and entry[0]
        ]
    folder = path.parent  # named after its commit: the parts must be those that this index names

    def download(patterns: list[str]) -> None:
        with suppress(OSError, hf.errors.CachedRepoTreeNotFoundError):
            hf.get_cached_repo_tree(source, revision=folder.name)  # without it, any folder passes for whole
            hf.snapshot_download(source, revision=folder.name, allow_patterns=patterns, local_files_only=True)
            return
        with downloading(source, "the weights"):
            hf.snapshot_download(source, revision=folder.name, allow_patterns=patterns, tqdm_class=tqdm)

    patterns = [PIPELINE_INDEX, *(f"{part}/{file}" for part in parts for file in SMALL_FILES)]
    download(patterns)
    lacking = [part for part in parts if (folder / part / "config.json").exists()]  # as only networks have
    stems = [f"*model.{variant}", "*model"] if variant else ["*model"]
    for stem, suffix in product(stems, ("safetensors", "bin")):  # each part takes the first that it has
        files = (f"{stem}.{suffix}", f"{stem}-*-of-?????.{suffix}")
        download(patterns := patterns + [f"{part}/{file}" for part in lacking for file in files])
        if not (lacking := [part for part in lacking if not has_files(folder / part, *files)]):
            break
    return folder


def has_files(folder: Path, *patterns: str) -> bool:
    return any(any(folder.glob(pattern)) for pattern in patterns)


def _snapshot(source: str, whole: Callable[[str], Path], config: str = "config.json", **wanted: Any) -> Path:
    with suppress(OSError, SetupError):
        return whole(hf.snapshot_download(source, local_files_only=True, **wanted))
    # The rest comes from the commit of the config, which may be here already. A mirror's listing can lag.
    commit = hub_file(source, config).parent.name
    with downloading(source, "the weights"):
        hf.get_hf_file_metadata(hf.hf_hub_url(source, config))  # fails at once, as above
        log.info("Downloading %s", source)
        folder = hf.snapshot_download(source, revision=commit, tqdm_class=tqdm, **wanted)
    return whole(folder)


def weight_files(folder: Path) -> list[Path]:
    if not (index := folder / f"{_WEIGHTS}.index.json").exists() or (folder / _WEIGHTS).exists():
        return [folder / _WEIGHTS]
    with loading(index, "an index of weights"):
        return [folder / name for name in sorted(set(json.loads(index.read_bytes())["weight_map"].values()))]


def _whole(folder: Path, parts: Sequence[Sequence[str]]) -> Path:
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
def downloading(repository: str, what: str) -> Iterator[None]:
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
    except Exception as error:  # the hub's client lets its transport's errors through
        cause = str(error.__cause__ or error).strip().partition("\n")[0].rstrip(".")
        raise SetupError(
            f"Cannot download {what} from {repository}; check the name and the network ({cause})."
        ) from None
