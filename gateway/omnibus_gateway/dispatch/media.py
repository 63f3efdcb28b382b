"""Loads the audio and images that a JSON body names, from data URIs or allowed URLs."""

import asyncio
import binascii
import io
import string
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from urllib.parse import unquote, urlsplit

import httpx2

from omnibus.errors import OmnibusError, invalid_field, quote_text
from omnibus_gateway.policy import Policy

FETCH_SECONDS = 10  # This is the total for all of a request's files.
MAX_REDIRECTS = 5
MAX_FILES = 64
_MAX_URL_CHARACTERS = 65_536
_CHUNK_CHARACTERS = 256 * 1024
_NOT_BASE64 = bytes(set(range(256)) - set(f"{string.ascii_letters}{string.digits}+/=".encode()))


def decode_base64(text: str, start: int = 0) -> bytes:
    """Decode a chunk at a time, since the decoder holds the GIL. Line breaks and the like are skipped."""
    file, rest = io.BytesIO(), b""
    for at in range(start, len(text), _CHUNK_CHARACTERS):
        chunk = rest + text[at : at + _CHUNK_CHARACTERS].encode("ascii").translate(None, _NOT_BASE64)
        end = len(chunk) - len(chunk) % 4
        file.write(binascii.a2b_base64(chunk[:end]))
        rest = chunk[end:]
    file.write(binascii.a2b_base64(rest))
    return file.getvalue()


def decode_data_uri(uri: str, field: str, example: str = "audio/wav") -> bytes:
    start = uri.find(",") + 1
    with suppress(ValueError):
        if (
            uri.startswith("data:")
            and uri.endswith(";base64,", 0, start)
            and (file := decode_base64(uri, start))
        ):
            return file
    raise invalid_field(field, f"Send the file inline, as data:{example};base64,...")


class MediaFetcher:
    def __init__(self, policy: Policy) -> None:
        self._domains = policy.media_domains
        self._folder = policy.media_folder and policy.media_folder.resolve()
        self._tls = httpx2.create_ssl_context() if self._domains else True

    async def fetch(self, uris: Iterable[str], field: str, limit: int) -> dict[str, bytes]:
        """Fetch those of `uris` that are http(s) or file URLs. `limit` bounds their total size in bytes."""
        urls = [uri for uri in uris if uri[:8].lower().startswith(("http://", "https://", "file:"))]
        if len(urls) > MAX_FILES:
            raise invalid_field(field, f"A request may name {MAX_FILES} URLs.")
        if any(len(url) > _MAX_URL_CHARACTERS for url in urls):
            raise invalid_field(field, f"A URL may have {_MAX_URL_CHARACTERS:,} characters.")
        files, remaining = dict[str, bytes](), limit
        try:
            async with asyncio.timeout(FETCH_SECONDS):
                for url in urls:
                    if url not in files:
                        local = url.lower().startswith("file:")
                        files[url] = await (
                            asyncio.to_thread(self._read_local, url, remaining)
                            if local
                            else self._download(url, remaining)
                        )
                    if (remaining := remaining - len(files[url])) < 0:
                        raise OmnibusError(
                            "too_large", f"{field}: Files by URL may have {limit >> 20} MiB.", field
                        )
        except TimeoutError:
            raise invalid_field(field, f"The file did not come within {FETCH_SECONDS} s.") from None
        except _RefusedError as refusal:
            raise invalid_field(field, str(refusal)) from None
        except (httpx2.HTTPError, httpx2.InvalidURL, ValueError) as error:
            raise invalid_field(field, f"The URL cannot be fetched ({type(error).__name__}).") from None
        return files

    async def _download(self, url: str, limit: int) -> bytes:
        """Download a file, and stop as soon as it exceeds `limit` bytes."""
        request = httpx2.Request("GET", url)
        self._check_allowed(request.url)
        # Each download has its own client, so that no cookie passes from one caller's request to another's.
        headers = {"Accept-Encoding": "identity"}  # A small download must not unpack into a large one.
        async with httpx2.AsyncClient(verify=self._tls, timeout=None, headers=headers) as http:
            for _ in range(1 + MAX_REDIRECTS):
                async with http.stream("GET", request.url) as response:
                    if response.next_request:
                        self._check_allowed((request := response.next_request).url)
                        continue
                    if response.status_code != 200:
                        raise _RefusedError(
                            f"{quote_text(request.url.host)} answered {response.status_code}."
                        )
                    file = bytearray()
                    async for chunk in response.aiter_raw():
                        file += chunk
                        if len(file) > limit:
                            break
                    return _require_content(bytes(file))
        raise _RefusedError(f"The URL redirects more than {MAX_REDIRECTS} times.")

    def allows(self, url: httpx2.URL) -> bool:
        host = url.netloc.decode().lower()  # This includes the port, unless it is the scheme's default.
        return url.scheme in ("http", "https") and any(
            each == domain or (domain.startswith("*.") and each.endswith(domain[1:]))
            for each in (host, f"{host}:{443 if url.scheme == 'https' else 80}")
            for domain in self._domains
        )

    def _check_allowed(self, url: httpx2.URL) -> None:
        if not self.allows(url):
            raise _RefusedError(
                f"{quote_text(url.netloc.decode())} is not among the server's --allowed-media-domains. "
                "Send the file inline, as a base64 data: URI."
            )

    def _read_local(self, url: str, limit: int) -> bytes:
        """A missing file and one outside the folder get the same error, so that it reveals no paths."""
        parts = urlsplit(url)
        with suppress(OSError, RuntimeError, ValueError):
            if self._folder and parts.netloc in ("", "localhost"):
                path = Path(unquote(parts.path)).resolve()
                if path.is_relative_to(self._folder) and path.is_file():
                    with path.open("rb") as file:
                        return _require_content(file.read(limit + 1))
        raise _RefusedError(
            "There is no such file under the server's --allowed-local-media-path. "
            "Send the file inline, as a base64 data: URI."
        )


class _RefusedError(Exception):
    pass


def _require_content(file: bytes) -> bytes:
    if not file:
        raise _RefusedError("The file is empty.")
    return file
