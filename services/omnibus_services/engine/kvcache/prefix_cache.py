"""Which slot of the cache a sequence gets, and how much of its prompt is there already."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field


@dataclass(eq=False)
class Slot:
    index: int
    held: list[Hashable] = field(default_factory=list)  # for each cached position, all that went in there


class Slots:
    def __init__(self, count: int) -> None:
        self._all = [Slot(index) for index in range(count)]
        self._idle = list(self._all)  # the longest idle first

    def __len__(self) -> int:
        return len(self._all)

    @contextmanager
    def claimed(self, prompt: Sequence[Hashable], copy: Callable[[int, int, int], None]) -> Iterator[Slot]:
        """A slot that holds as much of `prompt` as any did. What it is left with serves later prompts."""
        slot, source = self.take(prompt)
        try:
            if source is not slot:
                shared, slot.held = slot.held, []  # not held until it is copied
                copy(source.index, slot.index, len(shared))
                slot.held = shared
            yield slot
        finally:
            self.give_back(slot)

    def take(self, prompt: Sequence[Hashable] = ()) -> tuple[Slot, Slot]:
        """A slot whose `held` is the longest cached start of `prompt`, and the slot to copy that from.

        The scheduler starts no more jobs than there are slots.
        """
        shared, source = max(
            ((_shared(slot.held, prompt), slot) for slot in self._all), key=lambda pair: pair[0]
        )
        # A chat's next turn goes on in its own slot. One that shares only a system prompt leaves that be.
        slot = source if source in self._idle and 2 * shared > len(source.held) else self._idle[0]
        self._idle.remove(slot)
        slot.held = source.held[:shared]
        return slot, source

    def give_back(self, slot: Slot) -> None:
        self._idle.append(slot)


def _shared(held: Sequence[Hashable], prompt: Sequence[Hashable]) -> int:
    pairs = enumerate(zip(held, prompt, strict=False))
    return next((length for length, (ours, theirs) in pairs if ours != theirs), min(len(held), len(prompt)))
