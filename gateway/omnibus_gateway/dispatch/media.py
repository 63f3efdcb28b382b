"""Recordings and pictures that a JSON body names: inline, or where the operator allows."""

import asyncio
import base64
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from urllib.parse import unquote, urlsplit

import httpx2

from omnibus.errors import OmnibusError, invalid_field, quote_text
from omnibus_gateway.policy import Policy

FETCH_SECONDS = 10  # for all of a request's files
MAX_REDIRECTS = 5
MAX_FILES = 64


def inline_file(uri: str, field: str, example: str = "audio/wav") -> bytes:
    header, _, data = uri.partition(",")
    with suppress(ValueError):
        if header.startswith("data:") and header.endswith(";base64") and (file := base64.b64decode(data)):
            return file
    raise invalid_field(field, f"Send the file inline, as data:{example};base64,...")


class MediaFetcher:
    def __init__(self, policy: Policy) -> None:
        self._domains = policy.media_domains
        self._folder = policy.media_folder and policy.media_folder.resolve()
        self._tls = httpx2.create_ssl_context() if self._domains else True

    async def fetched(self, uris: Iterable[str], field: str, limit: int) -> dict[str, bytes]:
        """The files of those that are URLs. `limit` is the bytes of them all."""
        urls = [uri for uri in uris if uri[:8].lower().startswith(("http://", "https://", "file:"))]
        if len(urls) > MAX_FILES:
            raise invalid_field(field, f"A request may name {MAX_FILES} URLs.")
        files, left = dict[str, bytes](), limit
        try:
            async with asyncio.timeout(FETCH_SECONDS):
                for url in urls:
                    if url not in files:
                        local = url.lower().startswith("file:")
                        files[url] = await (
                            asyncio.to_thread(self._read, url, left) if local else self._download(url, left)
                        )
                    if (left := left - len(files[url])) < 0:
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
        """It stops just past the limit."""
        request = httpx2.Request("GET", url)
        self._check(request.url)
        # A client of its own, so that no cookie passes from one caller's request to another's.
        headers = {"Accept-Encoding": "identity"}  # a small download must not unpack into a large one
        async with httpx2.AsyncClient(verify=self._tls, timeout=None, headers=headers) as http:
            for _ in range(1 + MAX_REDIRECTS):
                async with http.stream("GET", request.url) as response:
                    if response.next_request:
                        self._check((request := response.next_request).url)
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
                    return _not_empty(bytes(file))
        raise _RefusedError(f"The URL redirects more than {MAX_REDIRECTS} times.")

    def allows(self, url: httpx2.URL) -> bool:
        place = url.netloc.decode().lower()  # with its port, unless that is the scheme's own
        return url.scheme in ("http", "https") and any(
            each == domain or (domain.startswith("*.") and each.endswith(domain[1:]))
            for each in (place, f"{place}:{443 if url.scheme == 'https' else 80}")
            for domain in self._domains
        )

    def _check(self, url: httpx2.URL) -> None:
        if not self.allows(url):
            raise _RefusedError(
                f"{quote_text(url.netloc.decode())} is not among the server's --allowed-media-domains. "
                "Send the file inline, as a base64 data: URI."
            )

    def _read(self, url: str, limit: int) -> bytes:
        """One answer for what is outside the folder and what is missing, which so tells nothing."""
        parts = urlsplit(url)
        with suppress(OSError, RuntimeError, ValueError):
            if self._folder and parts.netloc in ("", "localhost"):
                path = Path(unquote(parts.path)).resolve()
                if path.is_relative_to(self._folder) and path.is_file():
                    with path.open("rb") as file:
                        return _not_empty(file.read(limit + 1))
        raise _RefusedError(
            "There is no such file under the server's --allowed-local-media-path. "
            "Send the file inline, as a base64 data: URI."
        )


class _RefusedError(Exception):
    pass


def _not_empty(file: bytes) -> bytes:
    if not file:
        raise _RefusedError("The file is empty.")
    return file
