"""Model files from the Hugging Face hub."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from huggingface_hub import get_hf_file_metadata, hf_hub_download, hf_hub_url, try_to_load_from_cache
from huggingface_hub.errors import GatedRepoError, RemoteEntryNotFoundError
from tqdm import tqdm

from omnibus.errors import SetupError

PIPELINE_INDEX = "model_index.json"  # names the parts of a checkpoint that diffusers saved

log = logging.getLogger(__name__)


class NoSuchFileError(SetupError):
    """The repository is there, and the file is not."""


def hub_file(repository: str, filename: str) -> Path:
    """A file that is on disk is used as it is, so that a start needs no network."""
    cached = try_to_load_from_cache(repository, filename)
    if isinstance(cached, str):
        return Path(cached)
    with downloading(repository, filename):
        # This fails at once, where the download would retry aloud for half a minute.
        get_hf_file_metadata(hf_hub_url(repository, filename))
        log.info("Downloading %s from %s", filename, repository)
        # The hub's own bar hides itself from logs, which is where a container shows its start.
        return Path(hf_hub_download(repository, filename, tqdm_class=tqdm))


def checkpoint_file(source: str, filename: str) -> Path:
    """A file of a checkpoint that is a folder or a hub id."""
    return Path(source, filename) if Path(source).is_dir() else hub_file(source, filename)


@contextmanager
def downloading(repository: str, what: str) -> Iterator[None]:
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
