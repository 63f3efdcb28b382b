"""Allocates a CPU's KV cache, in which each sequence has one page that is as long as the context.

Such a page is only address space until it is written, so the limit is on tokens rather than on pages.
"""

from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Sequence

from omnibus_services.engine.kvcache.pool import KVCache
from omnibus_services.engine.kvcache.prefix_cache import Page, PrefixCache
from omnibus_services.engine.kvcache.sizing import CacheSize, whole_blocks


class LongPageCache(PrefixCache):
    def __init__(self, cache: KVCache, size: CacheSize) -> None:
        super().__init__(cache, size.pages)
        self._cache, self._budget = cache, size.tokens
        self._reserved: Counter[Page] = Counter()  # These are the tokens of the running sequences.
        self._resident: Counter[Page] = Counter()  # These also count what earlier sequences have left.
        self._conversation_ids: dict[Page, str | None] = {}

    def has_room(self, sequences: int, tokens: int, digests: Callable[[], Iterable[bytes]]) -> bool:
        return sequences * whole_blocks(tokens) <= self._budget - self._reserved.total()

    def claim(self, pages: list[Page], keys: Sequence[Hashable], conversation_id: str | None = None) -> int:
        """A conversation whose history was cut writes over its old page, which nobody will read again."""
        own = [
            page
            for page in self._idle
            if conversation_id and self._conversation_ids.get(page) == conversation_id
        ]
        self._idle = dict.fromkeys(own) | self._idle
        length = super().claim(pages, keys)
        self.extend(pages, 1)
        self._conversation_ids[pages[0]] = conversation_id
        return length

    def reserve(self, sequences: Sequence[list[Page]], tokens: int) -> int:
        tokens = whole_blocks(tokens)
        own = sum(self._reserved[page] for pages in sequences for page in pages)
        if len(sequences) * tokens - own > self._budget - self._reserved.total():
            return 0
        for pages in sequences:
            self.extend(pages, 1)
            self._reserved[pages[0]] = tokens
        self._resident |= self._reserved
        self._evict()
        return tokens

    def release(self, pages: Sequence[Page], tainted: bool = False) -> None:
        super().release(pages, tainted)
        for page in pages:
            del self._reserved[page]

    def _written(self, page: Page) -> int:
        return self._resident[page] + 1  # The CPU back end writes a spare position.

    def _evict(self) -> None:
        """Free the unused ends of running pages, and then the least recently used pages, until all fits."""
        for page in [*self._reserved, *self._idle]:
            if self._resident.total() <= self._budget:
                return
            if (kept := self._reserved[page]) < self._resident[page]:
                self._cache.discard(page.index, kept, self._written(page))
                self._resident[page] = kept
                if not page.users:
                    self._forget(page)
