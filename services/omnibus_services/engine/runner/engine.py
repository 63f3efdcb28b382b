"""Implements continuous batching for every autoregressive model: chats, speech and transcription.

A job claims a slot, opens a sequence in it, prefills it, and then shares each decode step. Every method runs
on the device thread.
"""

import logging
from collections.abc import Generator, Hashable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from omnibus.errors import OmnibusError
from omnibus_services.engine.kvcache.attention import CachedAttention
from omnibus_services.engine.kvcache.layout import Span
from omnibus_services.engine.kvcache.long_pages import LongPageCache
from omnibus_services.engine.kvcache.pool import KVCache
from omnibus_services.engine.kvcache.prefix_cache import Page, PrefixCache
from omnibus_services.engine.kvcache.sizing import CacheSize, bytes_per_token
from omnibus_services.engine.loading.device import Placement, make_generator, overflow_error
from omnibus_services.engine.runner.model import MORE_FRAMES, AutoregressiveModel
from omnibus_services.engine.runner.model_runner import DecodeRunner, PrefillRunner
from omnibus_services.engine.runner.page_queue import PageQueue
from omnibus_services.engine.runner.sequence import SequenceInputs, SequenceState
from omnibus_services.engine.runner.transfer import Download
from omnibus_services.runtime.jobs import AGAIN, Batched, Call, Until
from omnibus_services.runtime.workload import current_workload

log = logging.getLogger(__name__)


class Engine:
    def __init__(self, model: AutoregressiveModel, placement: Placement, size: CacheSize) -> None:
        self.size = size
        self._model = model
        self._cache = KVCache(placement, model.cache_shape, size)
        self._prefix_cache = (
            LongPageCache(self._cache, size) if placement.can_sync else PrefixCache(self._cache, size.pages)
        )
        # Each slot has a second one for its twin, so no sequence holds one slot and waits for another.
        self.num_slots = size.slots // 2 if model.has_twins else size.slots
        self._free_slots = set(range(self.num_slots))
        self.queue = PageQueue()
        self._prefill_runner = PrefillRunner(model, self._cache, placement)
        self._decode_runner = DecodeRunner(model, self._cache, placement)
        self._runs_ahead = not placement.can_sync  # A CPU has no device to keep busy meanwhile.
        self._in_flight: tuple[list[SequenceState], Download] | None = None
        self._prefill = Batched(self._prefill_batch, size.slots, stateless=True, prefill=True)
        self._decode = Batched(self._decode_batch, size.slots, stateless=True)
        log.info(
            "The KV cache takes up to %.2f GB: %s tokens, for up to %d sequences of up to %s.",
            size.tokens * bytes_per_token(model.cache_shape, placement) / 1e9,
            f"{size.tokens:,}",
            size.slots,
            f"{size.context:,}",
        )

    @contextmanager
    def claim_slot(self) -> Iterator[int]:
        """A slot is always free here, because the scheduler starts no more jobs than there are slots."""
        self._free_slots.remove(slot := min(self._free_slots))
        try:
            self._model.begin(slot)
            yield slot
        finally:
            self._free_slots.add(slot)

    @contextmanager
    def open_sequence(self, slot: int, inputs: SequenceInputs) -> Iterator[SequenceState]:
        caller = workload.caller if (workload := current_workload.get()) else ""
        sequence = SequenceState(slot, inputs, make_generator(inputs.seed), caller)
        if inputs.twin:  # Being stopped, it has its outputs discarded.
            sequence.twin = SequenceState(self.num_slots + slot, inputs.twin, make_generator(0), stopped=True)
        try:
            for each in sequence.with_twin:
                self._decode_runner.begin(each)
            yield sequence
        finally:
            sequence.stopped = True
            for each in sequence.with_twin:
                self._prefix_cache.release(each.pages, tainted=sequence.overflowed)
            self.queue.leave(sequence)

    def prefill(self, sequence: SequenceState) -> Generator[Call | Until, Any, None]:
        """Wait for room in the KV cache, then prefill what the prefix cache lacks."""
        inputs = sequence.inputs
        tokens = min(len(inputs.keys) + inputs.num_steps, self.size.context)
        digests = cache(lambda: list(self._prefix_cache.page_digests(inputs.keys)))

        def has_room() -> bool:
            return self._prefix_cache.has_room(len(sequence.with_twin), tokens, digests)

        yield from self.queue.enter(sequence, has_room)
        for each in sequence.with_twin:
            if each.inputs.shares_prefix:
                cached = self._prefix_cache.claim(each.pages, each.inputs.keys, each.inputs.conversation_id)
                each.length = each.num_cached_tokens = cached
        self.reserve(sequence, tokens)
        for each in sequence.with_twin:
            if each.length < len(each.inputs.keys):
                yield Call(self._prefill, each, abort=each.options.abort)

    def reserve(self, sequence: SequenceState, tokens: int) -> bool:
        """Make room for this many positions in all, up to the context. Return whether there was memory."""
        if (tokens := min(tokens, self.size.context)) <= sequence.capacity:
            return True
        if not (room := self._prefix_cache.reserve([each.pages for each in sequence.with_twin], tokens)):
            return False
        for each in sequence.with_twin:
            self._cache.assign(each.slot, [page.index for page in each.pages])
        sequence.capacity = min(room, self.size.context)
        return True

    def cache_outputs(self, sequence: SequenceState, keys: Sequence[Hashable]) -> None:
        """Let later prompts reuse the first decoded positions too, whose inputs have these keys."""
        prompt = sequence.inputs.keys
        self._prefix_cache.commit(sequence.pages, [*prompt, *keys], len(prompt), len(prompt) + len(keys))

    @contextmanager
    def scratch_attention(self, slot: int, tokens: int) -> Iterator[CachedAttention]:
        """Lend pages for one pass that the caller runs itself, in a cache that has room for every slot."""
        pages: list[Page] = []
        self._prefix_cache.reserve([pages], tokens)
        try:
            self._cache.assign(slot, indexes := [page.index for page in pages])
            yield self._prefill_runner.attention([Span(slot, indexes, 0, tokens)])
        finally:
            self._prefix_cache.release(pages)

    def next_output(
        self, sequence: SequenceState, run_ahead: bool = True
    ) -> Generator[Call, Any, NDArray[np.float32]]:
        """Return the next step's output. With `run_ahead`, the step after it may have started by then."""
        if not (sequence.unread or sequence.overflowed):
            yield Call(self._decode, (sequence, run_ahead))
        if not sequence.unread:
            raise self.overflow_error()
        return sequence.unread.popleft()[1]

    def step(self, sequences: Sequence[SequenceState], run_ahead: bool) -> None:
        """Start a decode step, and add outputs to each sequence's `unread`. A failure changes nothing.

        With `run_ahead`, they are those of the step before, so the device works while the host handles them.
        """
        rows = [each for each in sequences if each.length < each.capacity and not each.stopped]
        rows.sort(key=lambda sequence: sequence.pages[0].index)  # A CPU reads adjacent pages in one call.
        if self._model.has_twins:
            rows = [row for sequence in rows for row in sequence.with_twin]
        launched = (rows, Download(self._decode_runner(rows))) if rows else None
        for sequence in rows:
            sequence.length += 1
        self._read_in_flight()
        self._in_flight = launched
        if not (run_ahead and self._runs_ahead):
            self._read_in_flight()

    @staticmethod
    def overflow_error() -> OmnibusError:
        return overflow_error("Serve it in a wider --dtype.")

    def _read_in_flight(self) -> None:
        if self._in_flight:
            (sequences, download), self._in_flight = self._in_flight, None
            rows = download.result().copy()  # The outputs would otherwise keep pinned memory in use.
            are_finite, flags = np.isfinite(rows).all(1).tolist(), rows[:, 0].tolist()
            for sequence, is_finite, flag, values in zip(
                sequences, are_finite, flags, rows[:, 1:], strict=True
            ):
                if not sequence.stopped:
                    sequence.stopped, sequence.overflowed = (
                        flag != MORE_FRAMES or not is_finite,
                        not is_finite,
                    )
                    if is_finite:
                        sequence.unread.append((flag, values))

    def _decode_batch(self, calls: list[tuple[SequenceState, bool]]) -> list[object]:
        sequences = [sequence for sequence, _ in calls]
        self.step(sequences, all(run_ahead for _, run_ahead in calls))
        return [None if sequence.unread or sequence.overflowed else AGAIN for sequence in sequences]

    def _prefill_batch(self, sequences: list[SequenceState]) -> list[object]:
        """Prefill the shortest prompts first. The most urgent has a part of each pass, so none starves."""
        runner = self._prefill_runner
        left = {sequence: len(sequence.inputs.keys) - sequence.length for sequence in sequences}
        needed = {sequence: -(-tokens // runner.row_tokens) for sequence, tokens in left.items()}
        rows = {sequences[0]: min(needed[sequences[0]], runner.max_rows // 4)}
        for sequence in sorted(sequences, key=left.__getitem__):
            if spare := runner.max_rows - sum(rows.values()):
                rows[sequence] = min(needed[sequence], rows.get(sequence, 0) + spare)
        spans = {each: each.span(min(count * runner.row_tokens, left[each])) for each, count in rows.items()}
        runner(
            list(spans.values()),
            [each.inputs.prompt(slice(span.start, span.stop)) for each, span in spans.items()],
            sequences[0].options if len(spans) == 1 else None,  # No request aborts a pass that it shares.
        )
        for sequence, span in spans.items():
            sequence.length = span.stop
            if sequence.inputs.shares_prefix:
                self._prefix_cache.commit(sequence.pages, sequence.inputs.keys, span.start, span.stop)
        return [AGAIN if sequence.length < len(sequence.inputs.keys) else None for sequence in sequences]
