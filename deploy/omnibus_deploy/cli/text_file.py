"""Reads a text, Markdown, HTML or EPUB file as the Markdown to speak, and refuses other documents."""

import re
from pathlib import Path

import chardet
import typer

from omnibus.errors import SetupError
from omnibus_deploy.cli.epub import read_epub
from omnibus_deploy.cli.html_text import html_to_markdown
from omnibus_deploy.cli.markdown_text import drop_front_matter, drop_html

MAX_TEXT_BYTES = 32 * 1024 * 1024

# Windows-1252 is the only single-byte code page, since a line of it is often taken for any other, which
# turns `£5` into `Ł5`. CP949 would take the `öß` of `Größe` for Korean, and EUC-KR does not.
_ENCODINGS = (
    *("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be"),
    *("cp1252", "cp932", "euc_jis_2004", "iso2022_jp_2", "gb18030", "big5hkscs", "euc_kr"),
)
_ZIP_START = b"PK\3\4"
_HTML_SUFFIXES = (".html", ".htm", ".xhtml")
_UNREAD_SUFFIXES = (
    ".rtf",
    ".pdf",
    ".doc",
    ".docx",
    ".odt",
    ".pages",
    ".mobi",
    ".azw3",
    ".fb2",
    ".mht",
    ".mhtml",
)
_PROLOG = r"(?:\s++|<\?xml[^>]*+>|(?><!--.*?-->))*+"
_HTML_START = re.compile(rf"{_PROLOG}<(?:!doctype\s+html|html|head|body)[\s>]", re.IGNORECASE | re.DOTALL)
_UNREAD_START = re.compile(r"\s*+(?:\{\\rtf|%PDF-|%!PS|<\?xml|MIME-Version:|From: <Saved by)")


def read_text_file(path: Path, encoding: str | None = None) -> str:
    data, suffix = _read_start(path), path.suffix.lower()
    if suffix in _UNREAD_SUFFIXES:
        raise _unread_error(path)
    if data.startswith(_ZIP_START) or suffix == ".epub":
        text = read_epub(path, MAX_TEXT_BYTES, lambda chapter: _decode(chapter, path, encoding))
    else:
        text = _decode(data, path, encoding)
        if (suffix in _HTML_SUFFIXES and not _UNREAD_START.match(text)) or _HTML_START.match(text):
            text = html_to_markdown(text)
        elif _UNREAD_START.match(text):
            raise _unread_error(path)
        else:
            text = drop_html(drop_front_matter(text))
    if not text.strip():
        raise SetupError(f"{path} has no text to speak.")
    return text


def decode_text_file(path: Path, encoding: str | None = None) -> str:
    """Return a file's characters, with any markup left as it is."""
    return _decode(_read_start(path), path, encoding)


def _read_start(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(MAX_TEXT_BYTES + 1)


def _decode(data: bytes, path: Path, encoding: str | None) -> str:
    if len(data) > MAX_TEXT_BYTES:
        raise SetupError(f"{path} is over {MAX_TEXT_BYTES >> 20} MiB. Save it as plain text, in parts.")
    if not encoding:
        encoding = chardet.detect(data, max_bytes=len(data) + 1, include_encodings=_ENCODINGS)["encoding"]
        if encoding is None:
            raise SetupError(
                f"{path} looks like a binary file. Save it as plain text, Markdown, HTML or EPUB. "
                "If it is text already, give --encoding, such as --encoding utf-8."
            )
        if not data.isascii() and not encoding.lower().startswith("utf"):
            typer.echo(f"Reading {path} as {encoding}. If that is wrong, give --encoding.", err=True)
    try:
        text = data.decode(encoding, errors="replace")
    except (LookupError, UnicodeError):
        raise SetupError(f"--encoding: {encoding} is unknown. Give a name such as cp1250.") from None
    return text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")


def _unread_error(path: Path) -> SetupError:
    return SetupError(
        f"{path} is not a text file that can be read. Save it as plain text, Markdown, HTML or EPUB."
    )
