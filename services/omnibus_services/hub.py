"""Model files from the Hugging Face hub."""

import logging
from pathlib import Path

from huggingface_hub import hf_hub_download, try_to_load_from_cache
from huggingface_hub.errors import RemoteEntryNotFoundError

from omnibus.errors import SetupError

log = logging.getLogger(__name__)


def hub_file(repository: str, filename: str) -> Path:
    """A file that is on disk is used as it is, so that a start needs no network."""
    cached = try_to_load_from_cache(repository, filename)
    if isinstance(cached, str):
        return Path(cached)
    log.info("Downloading %s from %s", filename, repository)
    try:
        return Path(hf_hub_download(repository, filename))
    except RemoteEntryNotFoundError:
        raise SetupError(f"{repository} has no {filename}; check the name.") from None
    except Exception as error:  # the hub's client lets its transport's errors through
        cause = str(error.__cause__ or error).strip().partition("\n")[0].rstrip(".")
        raise SetupError(
            f"Cannot download {filename} from {repository}; check the name and the network ({cause})."
        ) from None
