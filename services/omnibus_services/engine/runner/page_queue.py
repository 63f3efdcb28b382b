"""Decides which sequence gets pages of the KV cache next, so that callers share them fairly."""

from collections import Counter
from collections.abc import Callable, Generator
from typing import Any

from omnibus_services.engine.runner.sequence import SequenceState
from omnibus_services.runtime.jobs import Until


class PageQueue:
    """Sequences wait in order, but the caller with the fewest running sequences goes first."""

    def __init__(self) -> None:
        self._waiting: list[tuple[SequenceState, Callable[[], bool]]] = []
        self._running: set[SequenceState] = set()
        self._counts: Counter[str] = Counter()  # This counts the running sequences of each caller.

    def enter(self, sequence: SequenceState, has_room: Callable[[], bool]) -> Generator[Until, Any, None]:
        def may_start() -> bool:
            return self._waiting[0][0] is sequence and has_room()

        # A preempted sequence has waited once already.
        self._waiting.insert(0 if sequence.inputs.first_step else len(self._waiting), (sequence, has_room))
        self._reorder()
        try:
            while not may_start():
                yield Until(may_start)
            self._running.add(sequence)
        finally:
            self._waiting.remove((sequence, has_room))
            self._reorder()

    def leave(self, sequence: SequenceState) -> None:
        self._running.discard(sequence)
        self._reorder()

    def should_give_way(self, sequence: SequenceState) -> bool:
        """Return whether the next in line lacks room, and its caller runs at least two sequences fewer."""
        if not self._waiting:
            return False
        waiter, has_room = self._waiting[0]
        return self._counts[sequence.caller] >= self._counts[waiter.caller] + 2 and not has_room()

    def _reorder(self) -> None:
        self._counts = Counter(sequence.caller for sequence in self._running)
        self._waiting.sort(key=lambda entry: self._counts[entry[0].caller])
