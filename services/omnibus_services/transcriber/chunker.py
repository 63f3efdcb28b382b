"""Splits the speech in a recording of up to two hours into windows that end in pauses."""

import numpy as np
from numpy.typing import NDArray

from omnibus.errors import OmnibusError, invalid_field
from omnibus.transcripts import MAX_RECORDING_SECONDS
from omnibus_services.engine.vad import SAMPLE_RATE, VAD_FRAME_SAMPLES, VadStream, find_runs
from omnibus_services.media.audio_io import decode_mono_chunks, measure_seconds
from omnibus_services.transcriber.window import FRAME_RATE, FRAME_SAMPLES, WINDOW_FRAMES, Window

# A model leaves out the last sentence of a window that is full, since it may go on.
_EARLIEST_CUT_FRAMES, _LATEST_CUT_FRAMES = 18 * FRAME_RATE, 29 * FRAME_RATE
_PAUSE_FRAMES = 15
# A pause longer than the first is cut out, but for a margin of the second at each end.
_MAX_PAUSE_FRAMES, _MARGIN_FRAMES = 2 * FRAME_RATE, 30
# VAD hears singing and whispering only now and then, so near speech a faint sign of it is enough.
_FAINT_PROBABILITY, _NEAR_FRAMES = 0.05, 5 * FRAME_RATE
_UNDECIDED_FRAMES = _NEAR_FRAMES + _MAX_PAUSE_FRAMES  # Speech in the next block may yet claim these.
_BLOCK_SAMPLES = 40 * SAMPLE_RATE  # This is a whole number of VAD's frames too.
_SILENCE_POWER = 1e-7


class AudioChunker:
    """Holds the next window of a recording. The constructor and `advance` decode audio, so they block.

    With `keep_noise`, only silence counts as a pause.
    """

    def __init__(self, file: bytes, keep_noise: bool = False) -> None:
        self.seconds = measure_seconds(file, "file", MAX_RECORDING_SECONDS)
        if self.seconds > MAX_RECORDING_SECONDS:
            raise _too_long_error()
        self.num_samples = 0  # This many have been read.
        self._keep_noise = keep_noise
        self._chunks = decode_mono_chunks(file, "file", SAMPLE_RATE)
        self._vad = VadStream()
        self._unread = np.zeros(0, np.float32)
        self._at_end = False
        self._buffer = self._read_block()
        if not self.num_samples:
            raise invalid_field("file", "The file holds no audio.")
        self._cut_pauses()
        self.window = self._next_window()

    @property
    def ended(self) -> bool:
        return self._at_end and not self._buffer

    @property
    def in_last_window(self) -> bool:
        return self._at_end and len(self._buffer) <= WINDOW_FRAMES

    def advance(self, frames: int) -> None:
        """Drop the window's first frames. A call reads one block, so in a long pause the window is empty."""
        self._buffer = self._buffer[frames:]
        if not self._is_full:
            self._buffer += self._read_block()
        self._cut_pauses()
        self.window = self._next_window()

    @property
    def _is_full(self) -> bool:
        return self._at_end or len(self._buffer) >= WINDOW_FRAMES + _UNDECIDED_FRAMES

    def _next_window(self) -> Window:
        """Return all the remaining audio if it fits, or else cut at a late pause so that no word is split."""
        if not self._is_full:
            return self._buffer[:0]
        if self.in_last_window:
            return self._buffer.levelled()
        window = self._buffer[:_LATEST_CUT_FRAMES].levelled()
        pauses = [
            (start, stop)
            for start, stop in find_runs(~window.speech)
            if stop - max(start, _EARLIEST_CUT_FRAMES) >= _PAUSE_FRAMES
        ]
        # Every window takes the encoder as long, so the last pause is the best.
        start, stop = pauses[-1] if pauses else (0, len(window))
        start = max(start, _EARLIEST_CUT_FRAMES)
        costs = (window.powers * window.probabilities)[start:stop]
        quietest = int(np.argmin(np.convolve(costs, np.ones(_PAUSE_FRAMES), "valid")))
        return window[: start + quietest + _PAUSE_FRAMES // 2]

    def _read_block(self) -> Window:
        chunks, length = [self._unread], len(self._unread)
        while length < _BLOCK_SAMPLES and (chunk := next(self._chunks, None)) is not None:
            chunks.append(np.nan_to_num(chunk, posinf=0, neginf=0))
            length += len(chunk)
        samples, self._unread = np.split(np.concatenate(chunks), [_BLOCK_SAMPLES])
        first, count = self.num_samples // FRAME_SAMPLES, len(samples) // FRAME_SAMPLES
        self.num_samples += len(samples)
        self._at_end = length < _BLOCK_SAMPLES
        if self.num_samples > (MAX_RECORDING_SECONDS + 1) * SAMPLE_RATE:  # The packets understated it.
            raise _too_long_error()
        probabilities = self._vad.feed(np.pad(samples, (0, -len(samples) % VAD_FRAME_SAMPLES)))
        middles = np.arange(count) * FRAME_SAMPLES + FRAME_SAMPLES // 2
        frames = samples[: count * FRAME_SAMPLES].reshape(count, FRAME_SAMPLES)
        return Window(frames, first + np.arange(count), probabilities[middles // VAD_FRAME_SAMPLES])

    def _cut_pauses(self) -> None:
        buffer, positions = self._buffer, self._buffer.positions
        is_near_speech = np.minimum(*_distances(positions, buffer.speech)) <= _NEAR_FRAMES
        wanted = is_near_speech & (buffer.probabilities >= _FAINT_PROBABILITY)
        if self._keep_noise:
            wanted |= buffer.powers > _SILENCE_POWER
        since, until = _distances(positions, wanted)
        keep = (np.minimum(since, until) <= _MARGIN_FRAMES) | (since + until <= _MAX_PAUSE_FRAMES)
        if not self._at_end:
            keep |= positions >= self.num_samples // FRAME_SAMPLES - _UNDECIDED_FRAMES
        self._buffer = buffer[keep]


def _distances(positions: NDArray[np.int64], mask: NDArray[np.bool_]) -> NDArray[np.float64]:
    """Return how far each frame is from the last marked frame, and from the next."""
    last = np.maximum.accumulate(np.where(mask, positions, -np.inf))
    following = np.minimum.accumulate(np.where(mask, positions, np.inf)[::-1])[::-1]
    return np.stack([positions - last, following - positions])


def _too_long_error() -> OmnibusError:
    return OmnibusError("too_large", "file: The recording lasts over two hours. Send it in parts.", "file")
