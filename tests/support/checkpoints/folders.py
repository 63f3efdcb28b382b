"""Folders for checkpoints that are built once in a test process, and removed when it exits."""

from pathlib import Path
from tempfile import TemporaryDirectory, mkdtemp

_ROOT = TemporaryDirectory(prefix="tiny-checkpoints-")


def make_folder():
    return Path(mkdtemp(dir=_ROOT.name))
