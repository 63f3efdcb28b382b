"""Verifies the files in the hub's cache against the hub's hashes, when they are new or have changed."""

import hashlib
import logging
import re
from contextlib import suppress
from functools import cache
from pathlib import Path

_HASH = re.compile(r"[0-9a-f]{40}|[0-9a-f]{64}")
_LARGE_BYTES = 10**9  # Hashing this much takes long enough to need a line in the log.

log = logging.getLogger(__name__)


def is_intact(snapshot: Path, name: str, etag: str | None = None) -> bool:
    """Return whether a file of a snapshot has the hub's hash. A file whose hash is unknown passes."""
    path = snapshot / name
    record = snapshot.parents[1] / "verified" / snapshot.name / f"{name}.stat"
    recorded_hash = recorded_stat = ""
    with suppress(OSError, ValueError):
        recorded_hash, recorded_stat = record.read_text().splitlines()
    # The cache names a link's target after its hash. In a copy without links, only the record has it.
    expected = path.readlink().name if path.is_symlink() else etag or recorded_hash
    if not _HASH.fullmatch(expected):
        return True
    status = path.stat()
    stat = f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"
    if (recorded_hash, recorded_stat) == (expected, stat):
        return True
    if not _has_hash(path, expected, stat):
        return False
    with suppress(OSError):  # A cache that is read-only or full still serves.
        record.parent.mkdir(parents=True, exist_ok=True)
        record.write_text(f"{expected}\n{stat}\n")
    return True


@cache
def _has_hash(path: Path, expected: str, stat: str) -> bool:
    """`stat` is part of the cache's key, so that a process reads each version of a file once."""
    if (size := path.stat().st_size) >= _LARGE_BYTES:
        log.info("Verifying %s", path)
    if len(expected) == 64:
        return _digest(path, hashlib.sha256()) == expected
    # The hub gives a small file's hash as git does, and a mirror may give the plain SHA-1.
    return any(_digest(path, hashlib.sha1(header)) == expected for header in (b"blob %d\0" % size, b""))


def _digest(path: Path, start: "hashlib._Hash") -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, lambda: start).hexdigest()
