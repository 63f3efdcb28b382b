"""Keeps on disk what is slow to make from a model's files, so that only its first start makes it."""

import hashlib
import logging
import shutil
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from platformdirs import user_cache_path

log = logging.getLogger(__name__)


@contextmanager
def cached_folder(
    kind: str, sources: Sequence[Path], recipe: Sequence[Path], make: Callable[[Path], None]
) -> Iterator[Path]:
    """Yield a folder that `make` has filled from the files `sources`. Read it before the context ends.

    `recipe` lists the code of `make`. If that or a source changes, the folder is made anew and replaced.
    """
    source, stats = sources[0], [(stat.st_size, stat.st_mtime_ns) for stat in map(Path.stat, sources)]
    version = _digest(repr(stats).encode(), *(file.read_bytes() for file in recipe))
    folder = user_cache_path("omnibus") / kind / _digest(bytes(source.resolve())) / version
    try:
        if not folder.is_dir():
            _store(folder, make)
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
        try:
            made.rename(folder)
        except OSError:
            if not folder.is_dir():
                raise
    for other in folder.parent.glob("[!.]*"):
        if other != folder:
            shutil.rmtree(other, ignore_errors=True)


def _digest(*parts: bytes) -> str:
    return hashlib.sha256(b"".join(parts)).hexdigest()[:16]
