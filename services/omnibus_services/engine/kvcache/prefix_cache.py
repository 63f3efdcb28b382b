"""Allocates the pages of the KV cache, and shares those that hold the start of a prompt.

A prompt has one key for each position. Equal keys mean equal inputs. A key is a plain value, such as a
number, bytes or a tuple, whose `repr` identifies it.
"""

import hashlib
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import compress, count, islice, takewhile
from operator import ne
from typing import Protocol

_MAX_CANDIDATES = 64  # A part of a page is sought among this many of the latest that follow the same prefix.


class PageStorage(Protocol):
    page_size: int

    def copy(self, source: int, target: int, length: int) -> None: ...

    def clear(self, page: int, length: int) -> None: ...


@dataclass(eq=False)
class Page:
    index: int
    users: int = 0
    prefix: bytes = b""  # This is the digest of the pages before it.
    keys: list[Hashable] = field(default_factory=list)
    digest: bytes | None = None  # A full page has the digest of its prefix and its keys.
    tainted: bool = False  # It may hold a NaN, which no mask would hide from the next sequence.


class PrefixCache:
    def __init__(self, storage: PageStorage, num_pages: int) -> None:
        self._storage = storage
        self._page_size = storage.page_size
        self._idle = dict.fromkeys(map(Page, range(num_pages)))  # The least recently used comes first.
        self._by_digest: dict[bytes | None, Page] = {}
        self._by_prefix: dict[bytes, dict[Page, None]] = {}

    @property
    def num_idle(self) -> int:
        return len(self._idle)

    def page_digests(self, keys: Sequence[Hashable]) -> Iterator[bytes]:
        """Yield the digest of each full page of a prompt."""
        digest = b""
        for stop in range(self._page_size, len(keys) + 1, self._page_size):
            yield (digest := _digest(digest, keys[stop - self._page_size : stop]))

    def has_room(self, sequences: int, tokens: int, digests: Callable[[], Iterable[bytes]]) -> bool:
        """Return whether new sequences of this length fit. Pages shared with running ones cost nothing."""
        lacking = sequences * -(-tokens // self._page_size) - self.num_idle
        if lacking <= 0:
            return True
        cached = takewhile(self._by_digest.__contains__, digests())
        return lacking <= sum(self._by_digest[digest].users > 0 for digest in cached)

    def reserve(self, sequences: Sequence[list[Page]], tokens: int) -> int:
        """Give each list room for this many tokens, and return how many it then holds, or 0 if none grew."""
        count = -(-tokens // self._page_size)
        if sum(count - len(pages) for pages in sequences) > self.num_idle:
            return 0
        for pages in sequences:
            self.extend(pages, count)
        return count * self._page_size

    def claim(self, pages: list[Page], keys: Sequence[Hashable], conversation_id: str | None = None) -> int:
        """Put the longest cached prefix of `keys` in the empty list `pages`, and return its length.

        Full pages are shared. The rest of the prefix is in a page of the caller's own.
        """
        prefix = b""
        for digest in takewhile(self._by_digest.__contains__, self.page_digests(keys)):
            pages.append(self._use(self._by_digest[prefix := digest]))
        start = len(pages) * self._page_size
        rest = keys[start : start + self._page_size]
        candidates = islice(reversed(self._by_prefix.get(prefix, {})), _MAX_CANDIDATES)
        matches = ((_common_prefix_length(page.keys, rest), page) for page in candidates)
        shared, source = max(matches, key=lambda match: match[0], default=(0, None))
        if not (shared and source):
            return start
        # A chat's next turn continues in its own page. A chat that shares only a system prompt gets a copy.
        target = source if not source.users and 2 * shared > len(source.keys) else next(iter(self._idle))
        self._forget(target)
        pages.append(self._use(target))
        if target is not source:
            self._storage.copy(source.index, target.index, shared)
        self.commit(pages, keys, start, start + shared)
        return start + shared

    def extend(self, pages: list[Page], total: int) -> None:
        """Add idle pages until there are `total`. The caller has checked that enough are idle."""
        while len(pages) < total:
            self._forget(page := next(iter(self._idle)))
            pages.append(self._use(page))

    def commit(self, pages: Sequence[Page], keys: Sequence[Hashable], start: int, stop: int) -> None:
        """Record that the positions from `start` to `stop` are computed, so that others may reuse them."""
        size = self._page_size
        for number in range(start // size, -(-stop // size)) if start < stop else ():
            page, prefix = pages[number], pages[number - 1].digest if number else b""
            if prefix is None:  # The page before it is tainted.
                return
            page.prefix, page.keys = prefix, list(keys[number * size : min((number + 1) * size, stop)])
            self._by_prefix.setdefault(prefix, {})[page] = None
            if len(page.keys) == size:
                page.digest = _digest(prefix, page.keys)
                self._by_digest[page.digest] = page

    def release(self, pages: Sequence[Page], tainted: bool = False) -> None:
        # The last pages are evicted first, since they are of no use without those before them.
        for page in reversed(pages):
            page.users -= 1
            page.tainted |= tainted
            if page.tainted:
                self._forget(page)
            if not page.users:
                self._idle[page] = None
                if page.tainted:
                    page.tainted = False
                    self._storage.clear(page.index, self._written(page))

    def _written(self, page: Page) -> int:
        return self._page_size

    def _use(self, page: Page) -> Page:
        self._idle.pop(page, None)
        page.users += 1
        return page

    def _forget(self, page: Page) -> None:
        if self._by_digest.get(page.digest) is page:
            del self._by_digest[page.digest]
        if page.keys:
            del self._by_prefix[page.prefix][page]
            if not self._by_prefix[page.prefix]:
                del self._by_prefix[page.prefix]
        page.keys, page.digest = [], None


def _digest(prefix: bytes, keys: Sequence[Hashable]) -> bytes:
    """Python's own hash is too easy to collide, and would give one caller's context to another."""
    return hashlib.blake2b(prefix + repr(list(keys)).encode(), digest_size=16).digest()


def _common_prefix_length(cached_keys: Sequence[Hashable], prompt: Sequence[Hashable]) -> int:
    differences = compress(count(), map(ne, cached_keys, prompt))
    return next(differences, min(len(cached_keys), len(prompt)))
