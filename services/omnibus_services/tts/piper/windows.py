"""Decodes an encoded sentence in chunks, with a window of each block for every idle thread."""

from collections.abc import Callable, Generator
from functools import partial
from itertools import pairwise
from typing import Any

from omnibus.encoders import Samples
from omnibus_services.runtime.jobs import Call, Parallel, Part
from omnibus_services.tts.piper.network import EncodedSentence, PiperNetwork

# This is the first chunk, in frames of about 12 ms. A smaller one would be mostly context.
MIN_CHUNK_FRAMES = 28
# A longer window saves next to nothing, and only keeps other jobs waiting. The last block costs the most.
MAX_WINDOW_FRAMES, MAX_LAST_WINDOW_FRAMES = 768, 160
# A window is at least this many times its context, or else more threads would gain little.
_MIN_CONTEXTS = 3


class WindowedSentence:
    """Tracks how far each of the network's blocks has got through a sentence."""

    def __init__(self, network: PiperNetwork, encoded: EncodedSentence) -> None:
        self._network, self._encoded = network, encoded
        self._done = [0] * len(network.blocks)

    @property
    def frames_left(self) -> int:
        return self._encoded.frames - self._done[-1]

    def next_chunk(
        self, affordable: Callable[[], int] = lambda: MAX_WINDOW_FRAMES, least: int = MIN_CHUNK_FRAMES
    ) -> Generator[Call, Any, Samples]:
        """Return the samples of `least` frames or more. Use it with `yield from` in a job.

        `affordable` gives the frames that one thread has time for. It is asked when each call runs.
        """
        start, options = self._done[-1], self._encoded.options
        abort = options.abort if options else None
        while self._done[-1] == start:
            yield Call(Parallel(partial(self._next_windows, affordable)), start + least, abort=abort)
        return self._network.samples(self._encoded, start, self._done[-1])

    def _next_windows(self, affordable: Callable[[], int], needed: int, threads: int) -> list[Part]:
        """Advance the last block whose input is ready, at least until the samples can reach `needed`."""
        total, frames, block = self._encoded.frames, affordable(), len(self._done) - 1
        while True:
            longest = MAX_LAST_WINDOW_FRAMES if block == len(self._done) - 1 else MAX_WINDOW_FRAMES
            if threads > 1:  # While one job has every thread, a new job waits for one of its windows.
                longest //= 3
            start, context = self._done[block], self._network.blocks[block].context_frames
            stop = max(needed, start + threads * min(frames, longest))
            if total - stop < MIN_CHUNK_FRAMES:  # This avoids a tiny last window.
                stop = total
            needed = min(stop + context, total)
            if block == 0 or self._done[block - 1] >= needed:
                break
            block -= 1
        self._network.make_room(self._encoded, block, self._done, stop)
        self._done[block] = stop
        count = min(max((stop - start) // (_MIN_CONTEXTS * max(context, 1)), 1), threads)
        edges = [start + (stop - start) * number // count for number in range(count + 1)]
        return [partial(self._network.run, self._encoded, block, *window) for window in pairwise(edges)]
