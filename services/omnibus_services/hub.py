"""Model files from the Hugging Face hub."""

import logging
from pathlib import Path

from huggingface_hub import get_hf_file_metadata, hf_hub_download, hf_hub_url, try_to_load_from_cache
from huggingface_hub.errors import RemoteEntryNotFoundError
from tqdm import tqdm

from omnibus.errors import SetupError

log = logging.getLogger(__name__)


def hub_file(repository: str, filename: str) -> Path:
    """A file that is on disk is used as it is, so that a start needs no network."""
    cached = try_to_load_from_cache(repository, filename)
    if isinstance(cached, str):
        return Path(cached)
    try:
        # This fails at once, where the download would retry aloud for half a minute.
        get_hf_file_metadata(hf_hub_url(repository, filename))
        log.info("Downloading %s from %s", filename, repository)
        # The hub's own bar hides itself from logs, which is where a container shows its start.
        return Path(hf_hub_download(repository, filename, tqdm_class=tqdm))
    except RemoteEntryNotFoundError:
        raise SetupError(f"{repository} has no {filename}; check the name.") from None
    except Exception as error:  # the hub's client lets its transport's errors through
        cause = str(error.__cause__ or error).strip().partition("\n")[0].rstrip(".")
        raise SetupError(
            f"Cannot download {filename} from {repository}; check the name and the network ({cause})."
        ) from None
