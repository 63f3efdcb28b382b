"""Downloads model files from the Hugging Face hub into its cache, and replaces those that are damaged."""

import errno
import glob
import logging
import os
import shutil
import warnings
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path
from typing import Any

import huggingface_hub as hf  # Its names load lazily, and most commands use none of them.
from tqdm import tqdm

from omnibus.errors import SetupError, format_list
from omnibus_services.checksums import is_intact

_WILL_NOT_FIT = "Not enough free disk space"  # The hub's client warns of this, and then fills the disk.
# These are matched as text, because the Xet client's errors have no errno.
_DISK_FULL = (_WILL_NOT_FIT, os.strerror(errno.ENOSPC), os.strerror(errno.EDQUOT))

_fetched_files: ContextVar[set[Path]] = ContextVar("fetched_files")

log = logging.getLogger(__name__)


class DownloadError(SetupError):
    """The hub has no such repository, or cannot be reached."""


class NoSuchFileError(SetupError):
    """The repository exists, but the file does not."""


@contextmanager
def record_fetched_files() -> Iterator[set[Path]]:
    """Collect the files that `Checkpoint.fetch` is asked for. A folder may hold others that nothing loads."""
    files: set[Path] = set()
    token = _fetched_files.set(files)
    try:
        yield files
    finally:
        _fetched_files.reset(token)


def cached_file(repository: str, filename: str) -> Path | None:
    """Return the path of a hub file, if it is cached and intact."""
    snapshot = _cached_snapshot(repository, filename)
    return snapshot / filename if snapshot and is_intact(snapshot, filename) else None


def hub_file(repository: str, filename: str) -> Path:
    """Return the path of a hub file, downloading it only if it is not cached, or is damaged."""
    if snapshot := _cached_snapshot(repository, filename):
        _repair(repository, snapshot, filename)
        return snapshot / filename
    return _download(repository, filename)


class Checkpoint:
    """A checkpoint's files, in a folder or at one commit on the hub. A complete cache needs no network."""

    def __init__(self, source: str, config: str = "config.json") -> None:
        """The other files come from the commit of `config`, since a mirror's idea of `main` can lag."""
        self._repository = None if Path(source).is_dir() else source
        self._config = config
        self.folder = (
            hub_file(source, config).parents[config.count("/")] if self._repository else Path(source)
        )
        self._listing: list[str] = []
        if self._repository:
            with suppress(hf.errors.CachedRepoTreeNotFoundError):
                self._read_listing(self._repository)

    def find(self, *patterns: str) -> list[str]:
        """Return the names of the files, on disk or in the cached listing, that match any of the globs."""
        names = set()
        for pattern in patterns:
            depth = pattern.count("/")
            names |= {
                name for name in self._listing if name.count("/") == depth and fnmatchcase(name, pattern)
            }
            on_disk = filter(Path.is_file, self.folder.glob(pattern))
            names |= {path.relative_to(self.folder).as_posix() for path in on_disk}
        return sorted(names)

    def require(self, *alternatives: str, advice: str = "Download it again.") -> list[str]:
        """Return the names that match the first of the globs that matches any."""
        if names := next(filter(None, map(self.find, alternatives)), None):
            return names
        if self.fetch_listing():
            return self.require(*alternatives, advice=advice)
        raise SetupError(f"{self.folder} has no {' or '.join(alternatives)}. {advice}")

    def fetch_listing(self) -> bool:
        """Download the list of the repository's files unless it is cached, and return whether it is new."""
        if not self._repository or self._listing:
            return False
        with _downloading(self._repository, self._config, "the list of files") as bar:
            hidden: Any = partial(bar, disable=True)
            # The client caches the listing only as part of a download.
            hf.snapshot_download(
                self._repository,
                revision=self.folder.name,
                allow_patterns=self._config,
                tqdm_class=hidden,
            )
            self._read_listing(self._repository)
        return bool(self._listing)

    def fetch(self, names: Sequence[str]) -> Path:
        """Download those of the files that are missing or damaged, and return the checkpoint's folder."""
        _fetched_files.get(set()).update(self.folder / name for name in names)
        if not (repository := self._repository):
            return self.folder
        if missing := [name for name in names if not (self.folder / name).is_file()]:
            with _downloading(repository, self._config, what := format_list(missing, limit=3)) as bar:
                log.info("Downloading %s from %s", what, repository)
                patterns = list(map(glob.escape, missing))
                hf.snapshot_download(
                    repository, revision=self.folder.name, allow_patterns=patterns, tqdm_class=bar
                )
                for name in missing:
                    _check_download(repository, self.folder, name)
        for name in names:
            _repair(repository, self.folder, name)
        return self.folder

    def _read_listing(self, repository: str) -> None:
        self._listing = [file.path for file in hf.get_cached_repo_tree(repository, revision=self.folder.name)]


def _cached_snapshot(repository: str, filename: str) -> Path | None:
    cached = hf.try_to_load_from_cache(repository, filename)
    return Path(cached).parents[filename.count("/")] if isinstance(cached, str) else None


def _repair(repository: str, snapshot: Path, filename: str) -> None:
    if is_intact(snapshot, filename):
        return
    try:
        _download(repository, filename, replace_at=snapshot.name)
    except SetupError as error:
        raise SetupError(f"{snapshot / filename} is damaged. {error}") from None
    log.warning("%s was damaged, and has been downloaded again.", snapshot / filename)


def _download(repository: str, filename: str, replace_at: str | None = None) -> Path:
    """Download a file, or replace the cached one of the commit `replace_at`."""
    with _downloading(repository, filename, filename, replace_at) as bar:
        log.info("Downloading %s from %s", filename, repository)
        path = hf.hf_hub_download(
            repository, filename, revision=replace_at, force_download=bool(replace_at), tqdm_class=bar
        )
        _check_download(repository, Path(path).parents[filename.count("/")], filename)
    return Path(path)


def _check_download(repository: str, snapshot: Path, filename: str) -> None:
    etag = None
    if not (snapshot / filename).is_symlink():  # On a file system without links, the cache keeps no hash.
        etag = hf.get_hf_file_metadata(hf.hf_hub_url(repository, filename, revision=snapshot.name)).etag
    if not is_intact(snapshot, filename, etag):
        raise SetupError(
            f"The download of {filename} from {repository} does not have the hub's hash. "
            "Try again, and check any mirror or proxy."
        )


@contextmanager
def _downloading(repository: str, probe: str, what: str, revision: str | None = None) -> Iterator[Any]:
    """Ask the hub about the file `probe`, then run a download, and explain any failure in one line.

    This yields a class of progress bar. The hub's own is hidden without a terminal, as in a container's log,
    and after a failure it stays open, and prints over the error.
    """
    bars = ExitStack()

    class Bar(tqdm):  # type: ignore[misc]
        def __init__(self, *arguments: Any, **keywords: Any) -> None:
            super().__init__(*arguments, **keywords)
            bars.callback(self.close)

    try:
        # This fails at once, whereas a download would log retries for half a minute.
        hf.get_hf_file_metadata(hf.hf_hub_url(repository, probe, revision=revision))
        with bars, warnings.catch_warnings():
            # Some network file systems report no size, and so no free space.
            has_size = shutil.disk_usage(_cache_disk()).total > 0
            warnings.filterwarnings("error" if has_size else "ignore", _WILL_NOT_FIT)
            yield Bar
    except SetupError:
        raise
    except Exception as error:  # The hub's client does not wrap its transport's errors.
        raise _download_error(error, repository, what) from None


def _cache_disk() -> Path:
    cache = Path(hf.constants.HF_HUB_CACHE).absolute()
    return next(filter(Path.exists, (cache, *cache.parents)))


def _download_error(error: Exception, repository: str, what: str) -> SetupError:
    if isinstance(error, hf.errors.RemoteEntryNotFoundError):
        return NoSuchFileError(f"{repository} has no {what}; check the name.")
    if isinstance(error, hf.errors.GatedRepoError):
        return SetupError(
            f"{repository} is gated. Accept its terms at https://huggingface.co/{repository}, then set "
            "HF_TOKEN to a token of that account from https://huggingface.co/settings/tokens."
        )
    failed, cache = f"Cannot download {what} from {repository}", hf.constants.HF_HUB_CACHE
    cause = str(error.__cause__ or error).strip().partition("\n")[0].rstrip(".")
    if any(phrase in f"{error} {cause}" for phrase in _DISK_FULL):
        return SetupError(
            f"{failed}: the disk of {cache} is full ({cause}). Make room, or set HF_HOME to another disk."
        )
    if isinstance(error, OSError) and error.errno in (errno.EACCES, errno.EROFS):
        return SetupError(f"{failed}: {cache} is not writable ({cause}). Set HF_HOME to a folder that is.")
    return DownloadError(f"{failed}; check the name and the network ({cause}).")
