"""Reads the chapters of an EPUB book, in their reading order."""

import posixpath
import zipfile
import zlib
from collections.abc import Callable, Iterator
from functools import cache, partial
from pathlib import Path
from urllib.parse import unquote
from xml.etree import ElementTree

from omnibus.errors import SetupError
from omnibus_deploy.cli.html_text import DisplayRule, display_rules, html_to_markdown

_CONTAINER, _ENCRYPTION = "META-INF/container.xml", "META-INF/encryption.xml"
_DAMAGE = (zipfile.BadZipFile, zlib.error, ElementTree.ParseError, EOFError, LookupError, OSError, ValueError)


def read_epub(path: Path, max_bytes: int, decode: Callable[[bytes], str]) -> str:
    """Return the book as Markdown. All that is unpacked counts towards `max_bytes`."""
    try:
        with zipfile.ZipFile(path) as archive:
            if _CONTAINER not in archive.namelist():
                raise SetupError(
                    f"{path} is an office document or an archive. Save it as plain text, HTML or EPUB."
                )
            return "\n\n".join(filter(None, _Book(archive, max_bytes).read_chapters(decode)))
    except (*_DAMAGE, NotImplementedError):
        raise SetupError(f"{path} is damaged, or is not an EPUB book. Get or export it again.") from None


class _Book:
    def __init__(self, archive: zipfile.ZipFile, max_bytes: int) -> None:
        self._archive, self._max_bytes, self._num_bytes = archive, max_bytes, 0
        self._names = set(archive.namelist())
        self._encrypted: set[str] = set()
        if _ENCRYPTION in self._names:  # A book without DRM may list its fonts here.
            references = self._read_xml(_ENCRYPTION).iterfind(".//{*}CipherReference")
            self._encrypted = {_resolve("", each.attrib["URI"]) for each in references}

    def read_chapters(self, decode: Callable[[bytes], str]) -> Iterator[str]:
        @cache
        def read_rules(name: str) -> list[DisplayRule]:
            return display_rules(self._read(name).decode(errors="replace")) if name in self._names else []

        def linked_rules(chapter: str, href: str) -> list[DisplayRule]:
            return read_rules(_resolve(chapter, href))

        for name in self._find_chapters():
            yield html_to_markdown(decode(self._read(name)), partial(linked_rules, name))

    def _find_chapters(self) -> Iterator[str]:
        """Yield the spine, without the table of contents and what lies outside the reading order."""
        package_name = self._read_xml(_CONTAINER).findall(".//{*}rootfile")[0].attrib["full-path"]
        package = self._read_xml(package_name)
        items = {item.get("id"): item.attrib for item in package.iterfind("{*}manifest/{*}item")}
        contents = {each.get("href") for each in package.iterfind("{*}guide/{*}reference[@type='toc']")}
        for reference in package.iterfind("{*}spine/{*}itemref"):
            item = items[reference.get("idref")]
            is_navigation = "nav" in item.get("properties", "").split() or item["href"] in contents
            if reference.get("linear") != "no" and not is_navigation and "html" in item["media-type"]:
                yield _resolve(package_name, item["href"])

    def _read_xml(self, name: str) -> ElementTree.Element:
        return ElementTree.fromstring(self._read(name).lstrip())

    def _read(self, name: str) -> bytes:
        entry, book = self._archive.getinfo(name), self._archive.filename
        if name in self._encrypted or entry.flag_bits & 1:  # This bit means that it needs a password.
            raise SetupError(f"{book} is locked by DRM or a password. Use a copy that is not.")
        if entry.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise zipfile.BadZipFile  # EPUB allows no other method, and zipfile would not bound its output.
        self._num_bytes += entry.file_size
        if self._num_bytes > self._max_bytes:
            raise SetupError(f"{book} has over {self._max_bytes >> 20} MiB of text. Split it into parts.")
        with self._archive.open(entry) as file:
            return file.read(entry.file_size)


def _resolve(base: str, href: str) -> str:
    """Return the name in the archive of a link from the file `base`."""
    return posixpath.normpath(posixpath.join(posixpath.dirname(base), unquote(href))).lstrip("/")
