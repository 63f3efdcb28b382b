"""Does for a broker on this machine what nats-server does not: it syncs each write, and checks for room."""

import os
import time
from contextlib import suppress
from pathlib import Path

# Some file systems keep times this coarsely, so a file this young may change and keep its time.
_COARSE_NANOSECONDS = 2 * 10**9


class StoreDisk:
    """The files of one stream, under nats-server's `store_dir`. Every method blocks."""

    def __init__(self, store_dir: Path, stream: str) -> None:
        self._store_dir = store_dir
        self._stream = stream
        self._synced: dict[Path, int] = {}  # These are the modification times at which files were synced.

    def has_room(self, size: int) -> bool:
        usage = os.statvfs(self._store_dir)
        out_of_inodes = usage.f_files and usage.f_favail < 8  # A file system with no such limit reports 0.
        return usage.f_bavail * usage.f_frsize >= size and not out_of_inodes

    def sync(self) -> None:
        """Sync the stream's changed files, and the folders that lead to them."""
        paths = []
        for folder in self._store_dir.glob(f"jetstream/*/streams/{self._stream}"):
            paths += [*folder.rglob("*"), folder, *folder.parents[:4]]
        if not paths:
            raise FileNotFoundError(None, "--store-dir does not hold the broker's voices")
        synced = {}
        for path in paths:
            with suppress(FileNotFoundError):  # The broker removes a file once it holds no values.
                now, modified = time.time_ns(), path.stat().st_mtime_ns
                if self._synced.get(path) != modified:
                    _sync(path)
                if modified < now - _COARSE_NANOSECONDS:
                    synced[path] = modified
        self._synced = synced


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
