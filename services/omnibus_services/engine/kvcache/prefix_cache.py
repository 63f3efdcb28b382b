"""Allocates the slots of the KV cache, and reuses the prompt prefixes that they still hold."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field


@dataclass(eq=False)
class CacheSlot:
    index: int
    # There is one key for each cached position. Equal keys mean equal inputs.
    cached_keys: list[Hashable] = field(default_factory=list)


class PrefixCache:
    def __init__(self, num_slots: int) -> None:
        self._all = [CacheSlot(index) for index in range(num_slots)]
        self._idle = list(self._all)  # The least recently used slot comes first.

    @contextmanager
    def claim(self, prompt: Sequence[Hashable], copy: Callable[[int, int, int], None]) -> Iterator[CacheSlot]:
        """Yield a slot that holds the longest cached prefix of `prompt`. Later prompts reuse its contents."""
        slot, source = self.acquire(prompt)
        try:
            if source is not slot:
                shared, slot.cached_keys = slot.cached_keys, []  # It is not cached until it is copied.
                copy(source.index, slot.index, len(shared))
                slot.cached_keys = shared
            yield slot
        finally:
            self.release(slot)

    def acquire(self, prompt: Sequence[Hashable] = ()) -> tuple[CacheSlot, CacheSlot]:
        """Return a slot, and the slot from which to copy the longest cached prefix of `prompt`.

        A slot is always idle here, because the scheduler starts no more jobs than there are slots.
        """
        shared, source = max(
            ((_common_prefix_length(slot.cached_keys, prompt), slot) for slot in self._all),
            key=lambda pair: pair[0],
        )
        # A chat's next turn continues in its own slot. A chat that shares only a system prompt gets another.
        slot = source if source in self._idle and 2 * shared > len(source.cached_keys) else self._idle[0]
        self._idle.remove(slot)
        slot.cached_keys = source.cached_keys[:shared]
        return slot, source

    def release(self, slot: CacheSlot) -> None:
        self._idle.append(slot)


def _common_prefix_length(cached_keys: Sequence[Hashable], prompt: Sequence[Hashable]) -> int:
    pairs = enumerate(zip(cached_keys, prompt, strict=False))
    return next(
        (length for length, (ours, theirs) in pairs if ours != theirs), min(len(cached_keys), len(prompt))
    )
