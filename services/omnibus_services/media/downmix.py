"""Mixes channels to mono so that none cancels another, as an inverted one would in a plain sum."""

from collections.abc import Sequence

import numpy as np

from omnibus.encoders import Samples

BLOCK_SECONDS = 0.25

# Dialogue is in the centre. The keys are FFmpeg's names, and the proportions are about those of its downmix.
_WEIGHTS = {"FC": 1.4, "LFE": 0.1, "BL": 0.7, "BR": 0.7, "SL": 0.7, "SR": 0.7}
_MIN_CORRELATION = 0.3  # Below this, a channel has a sound of its own, and keeps the polarity that it had.
_SILENT_ENERGY = 1e-3  # A channel 30 dB under the loudest does not count when the level is set.
_FADE_SAMPLES = 256


class Downmixer:
    """Mixes one stream block by block, since a recording may be inverted only in part."""

    def __init__(self, channel_names: Sequence[str]) -> None:
        self._weights = np.array([_WEIGHTS.get(name, 1.0) for name in channel_names])
        self._polarities = np.ones(len(channel_names))
        self._energies = np.zeros(len(channel_names))
        self._gains: Samples | None = None

    def mix(self, block: Samples) -> Samples:
        """Mix a block of the shape [samples, channels]."""
        if block.shape[1] == 1:
            return block[:, 0]
        block = np.nan_to_num(block, posinf=0, neginf=0)
        gains = self._choose_gains(block)
        mixed: Samples = block @ gains
        if self._gains is not None:  # A sudden change of gain would click.
            head = block[:_FADE_SAMPLES]
            mixed[: len(head)] += np.linspace(1, 0, len(head)) * (head @ (self._gains - gains))
        self._gains = gains
        return mixed

    def _choose_gains(self, block: Samples) -> Samples:
        centred = block - block.mean(0, dtype=np.float64)
        covariance = centred.T @ centred
        energies = covariance.diagonal()
        loudest = energies.argmax()
        related = covariance[loudest] ** 2 > _MIN_CORRELATION**2 * energies[loudest] * energies
        self._polarities[related] = np.sign(covariance[loudest, related]) * self._polarities[loudest]
        self._energies += energies
        sounding = self._energies >= _SILENT_ENERGY * self._energies.max()
        gains: Samples = (self._polarities * self._weights / self._weights[sounding].sum()).astype(np.float32)
        return gains
