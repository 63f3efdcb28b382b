"""Keeps on disk what is slow to make from a model's files, so that only its first start makes it."""

import hashlib
import logging
import os
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from platformdirs import user_cache_path

log = logging.getLogger(__name__)

_CHECKSUM, _SOURCE = "checksum", "source"
_ABANDONED_SECONDS = 3600  # An unfinished folder of this age was left by a worker that was killed.
# Several installs may share the cache, as they do during an upgrade, and each needs its own version.
_KEPT_VERSIONS = 3
_UNUSED_SECONDS = 7 * 24 * 3600


@contextmanager
def cached_folder(
    kind: str, sources: Sequence[Path], recipe: Sequence[Path], make: Callable[[Path], None], key: str = ""
) -> Iterator[Path]:
    """Yield a folder that `make` has filled from the files `sources`. Read it before the context ends.

    `recipe` lists the code of `make`. If that or a source changes, the folder is made anew.
    Each `key` has a folder of its own.
    """
    source, stats = sources[0], [(stat.st_size, stat.st_mtime_ns) for stat in map(Path.stat, sources)]
    version = _digest(repr(stats).encode(), *(file.read_bytes() for file in recipe))
    folder = user_cache_path("omnibus") / kind / _digest(bytes(source.resolve()), key.encode()) / version
    with suppress(OSError):  # The folder may be missing or read-only.
        os.utime(folder)  # This records the use, so that no other worker deletes the folder while it is read.
    try:
        if not _is_whole(folder):
            _store(folder, make)
            (folder.parent / _SOURCE).write_bytes(bytes(source.resolve()))
            _prune_orphans(folder.parents[1])
        _prune_versions(folder)
    except OSError as error:
        with tempfile.TemporaryDirectory() as temporary:
            make(Path(temporary))  # If the error was a source's, it comes again, and with no warning.
            log.warning("%s cannot be cached, so each start will be slower: %s", source.name, error)
            yield Path(temporary)
    else:
        yield folder


def _store(folder: Path, make: Callable[[Path], None]) -> None:
    """The folder appears whole or not at all, even if several workers make it at once."""
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".", dir=folder.parent) as temporary:
        (made := Path(temporary) / "made").mkdir()
        make(made)
        (made / _CHECKSUM).write_bytes(_checksum(made))
        if not _is_whole(folder):
            shutil.rmtree(folder, ignore_errors=True)
        try:
            made.rename(folder)
        except OSError:
            if not _is_whole(folder):
                raise


def _is_whole(folder: Path) -> bool:
    """Damaged weights would load without an error, and give nonsense."""
    file = folder / _CHECKSUM
    return file.is_file() and file.read_bytes() == _checksum(folder)


def _checksum(folder: Path) -> bytes:
    digest = hashlib.sha256()
    for path in sorted(folder.iterdir()):
        if path.name != _CHECKSUM:
            with path.open("rb") as file:
                digest.update(path.name.encode() + hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest().encode()


def _prune_versions(current: Path) -> None:
    """Delete this folder's other versions, except for the few that were used last, and lately."""
    with suppress(OSError):  # Another worker may be deleting one.
        others = [other for other in current.parent.glob("[!.]*/") if other != current]
        for rank, other in enumerate(sorted(others, key=_age), start=2):
            if rank > _KEPT_VERSIONS or _age(other) > _UNUSED_SECONDS:
                shutil.rmtree(other, ignore_errors=True)


def _prune_orphans(kind: Path) -> None:
    """Delete the unfinished folders of killed workers, and the folders whose source is gone."""
    stale = []
    for entry in kind.iterdir():
        with suppress(OSError):  # Another worker may be making or deleting it.
            stale += [each for each in entry.glob(".*") if _age(each) > _ABANDONED_SECONDS]
            if not Path(os.fsdecode((entry / _SOURCE).read_bytes())).exists():
                stale.append(entry)
    for folder in stale:
        shutil.rmtree(folder, ignore_errors=True)


def _age(path: Path) -> float:
    return time.time() - path.stat().st_mtime


def _digest(*parts: bytes) -> str:
    return hashlib.sha256(b"".join(parts)).hexdigest()[:16]
