"""Decodes a segment once all its frames are there, for a flow that attends to the future.

No stream of such a flow equals its whole pass. So its adapter speaks a sentence at a time, and only the
vocoder streams within a sentence.
"""

from collections.abc import Callable, Generator, Sequence
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from omnibus.encoders import Samples
from omnibus.errors import OmnibusError
from omnibus_services.engine.codec.decoder import CodecState, DecoderStream, join_chunks
from omnibus_services.engine.codec.padded_batch import BatchedByLength
from omnibus_services.engine.loading.device import Placement
from omnibus_services.engine.pass_timer import timed
from omnibus_services.runtime.jobs import Call, Listener

Decoding = Generator[Call | Samples, Any, None]  # It yields calls, and chunks of audio as they are ready.

_FIRST_WINDOW_SECONDS, _WINDOW_SECONDS = 1, 4


class SegmentCodec(Protocol):
    sample_rate: int

    @property
    def frame_samples(self) -> float: ...

    def decode(self, frames: Tensor, codec_state: Any, /) -> Decoding:
        """`frames` is float32 [frames, width], and is never empty. Any noise comes from the state's seed."""


class SegmentDecoder:
    min_first_chunk = 1

    def __init__(self, codec: SegmentCodec) -> None:
        self.sample_rate, self.frame_samples = codec.sample_rate, codec.frame_samples
        self._codec = codec

    def open(self, slot: int, codec_state: CodecState, listener: Listener, first_chunk: int) -> DecoderStream:
        return _Stream(self._codec, codec_state, listener)

    def decode_due(self, streams: Sequence[DecoderStream]) -> None:
        """A stream becomes ready only by ending."""


class _Stream(DecoderStream):
    def __init__(self, codec: SegmentCodec, codec_state: CodecState, listener: Listener) -> None:
        super().__init__(listener, 1, codec.frame_samples / codec.sample_rate)
        self._decoding = self._decode(codec, codec_state)

    def _decode(self, codec: SegmentCodec, codec_state: CodecState) -> Decoding:
        if not self.frames:  # The caller would otherwise miss a sentence without knowing.
            raise OmnibusError("internal", "The model gave no speech for a sentence. Try another seed.")
        yield from codec.decode(torch.from_numpy(np.array(self.frames)), codec_state)

    def take(self) -> Generator[Call, Any, Samples | None]:
        """Run the decoding up to its next chunk. The stream stays ready until that has ended."""
        result = None
        while self.ready:
            try:
                item = self._decoding.send(result)
            except StopIteration:
                self.ready = False
                break
            if not isinstance(item, Call):
                return join_chunks([item])
            result = yield item
        return None


class WindowedVocoder:
    """Streams a convolutional vocoder in windows, whose samples equal those of one whole pass.

    Windows lie at fixed positions, and those of one shape share a batch, so none is padded.
    """

    def __init__(
        self, run: Callable[[Tensor, slice], Tensor], context: int, frame_rate: float, placement: Placement
    ) -> None:
        """`run` takes [rows, frames, width] and a span of those frames, and returns the span's samples.

        A sample depends on at most `context` frames on each side.
        """
        self._run, self._context, self._device = run, context, placement.device
        self._first, self._later = (round(frame_rate * n) for n in (_FIRST_WINDOW_SECONDS, _WINDOW_SECONDS))
        self._batches = BatchedByLength(lambda rows: self._run_rows(rows), placement)

    def __call__(self, frames: Tensor, start: int = 0) -> Decoding:
        """The frames before `start` are only context."""
        size = self._first
        while start < len(frames):
            # A rest that is shorter than the context would cost more as a window of its own.
            stop = start + size if start + size + self._context < len(frames) else len(frames)
            first = max(start - self._context, 0)
            window, span = frames[first : stop + self._context], (start - first, stop - first)
            yield (yield self._batches.call((window, slice(*span)), len(window), key=(len(window), span)))
            start, size = stop, self._later

    @timed("Vocoder")
    @torch.inference_mode()
    def _run_rows(self, rows: list[tuple[Tensor, slice]]) -> list[Samples]:
        windows = torch.stack([window for window, _ in rows]).to(self._device)
        return list(self._run(windows, rows[0][1]).float().cpu().numpy())
