"""Reads the text of a file."""

from pathlib import Path

import chardet

from omnibus.errors import SetupError


def read_text_file(path: Path) -> str:
    data = path.read_bytes()
    if (encoding := chardet.detect(data, max_bytes=len(data) + 1)["encoding"]) is None:
        raise SetupError(f"{path} is not a text file. Save it as plain text or Markdown.")
    return path.read_text(encoding, errors="replace")
