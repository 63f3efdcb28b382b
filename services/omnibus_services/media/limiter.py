"""Keeps the peaks of a stream below full scale, by turning it down smoothly around them.

Unlike FFmpeg's `alimiter` it needs no filter graph, so it costs a request's first audio next to nothing.
"""

import numpy as np

from omnibus.encoders import Samples

CEILING = 10 ** (-1 / 20)  # The spare decibel is for the overshoot of lossy codecs.
LOOKAHEAD_SECONDS = 0.003
RELEASE_DB_PER_SECOND = 60


class Limiter:
    """Limits mono audio. The output does not depend on how the input is chunked, and is not shifted in time.

    Audio without a peak near the ceiling passes unchanged. The last 3 ms are held back until `finish`.
    """

    def __init__(self, rate: int) -> None:
        self._lookahead = round(LOOKAHEAD_SECONDS * rate)
        # Attenuation is counted in whole steps of one sample's release, so that its sums are exact.
        self._step_db = RELEASE_DB_PER_SECOND / rate
        # The release begins during the lookahead, and the threshold allows for that.
        self._threshold = CEILING * 10 ** (-self._lookahead * self._step_db / 20)
        self._held = np.zeros(0, np.float32)
        self._held_steps = np.zeros(0, np.int64)

    def process(self, samples: Samples) -> Samples:
        steps = np.concatenate([self._held_steps, self._attenuation(samples)])
        samples = np.concatenate([self._held, samples])
        ready = max(len(samples) - self._lookahead, 0)
        self._held, self._held_steps = samples[ready:], steps[ready:]
        if not ready or not steps.any():
            return samples[:ready]
        # Averaging over the lookahead turns each jump into a ramp that ends at its peak.
        sums, window = np.cumsum(np.pad(steps, (1, 0))), self._lookahead + 1
        decibels = (sums[window:] - sums[:ready]) * (self._step_db / window)
        limited: Samples = (samples[:ready] * 10 ** (-decibels / 20)).astype(np.float32)
        return limited

    def finish(self) -> Samples:
        return self.process(np.zeros(self._lookahead, np.float32))

    def _attenuation(self, samples: Samples) -> np.ndarray:
        """Return the steps for each sample. They jump up at a peak, and then fall by one a sample."""
        levels = np.abs(samples)
        peaks = np.flatnonzero(levels > self._threshold)
        previous = self._held_steps[-1] if len(self._held_steps) else 0
        steps = np.zeros(len(samples), np.int64)
        if not previous and not peaks.size:
            return steps
        steps[peaks] = np.ceil(20 * np.log10(levels[peaks] / np.float64(self._threshold)) / self._step_db)
        released = np.arange(1, len(samples) + 1)
        return np.maximum.accumulate(np.maximum(steps + released, previous)) - released
