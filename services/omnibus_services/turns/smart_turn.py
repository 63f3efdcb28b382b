"""Judges with Smart Turn whether a speaker sounds finished."""

import asyncio
import logging
import threading
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TYPE_CHECKING

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from omnibus.encoders import Samples
from omnibus.errors import SetupError
from omnibus_services.engine.loading.onnx_session import open_session
from omnibus_services.engine.mel import mel_filters
from omnibus_services.engine.vad import SAMPLE_RATE
from omnibus_services.runtime.watchdog import watch_call
from omnibus_services.spec import explain_load_errors
from omnibus_services.turns.files import fetch_smart_turn, local_smart_turn

if TYPE_CHECKING:
    import onnxruntime

WINDOW_SAMPLES = 8 * SAMPLE_RATE
_FFT_SAMPLES, _HOP_SAMPLES, _MELS = 400, 160, 80
_WINDOW = np.hanning(_FFT_SAMPLES + 1)[:-1]
_FILTERS = mel_filters(_MELS, _FFT_SAMPLES, SAMPLE_RATE)
_MAX_CALL_SECONDS = 60

log = logging.getLogger(__name__)


def features(samples: Samples) -> Samples:
    """Return Whisper's log-mel spectrogram of the last 8 s, which are padded in front and standardized."""
    window = np.pad(samples[-WINDOW_SAMPLES:], (max(WINDOW_SAMPLES - len(samples), 0), 0))
    window = np.pad((window - window.mean()) / np.sqrt(window.var() + 1e-7), _FFT_SAMPLES // 2, "reflect")
    spectra = np.fft.rfft(sliding_window_view(window, _FFT_SAMPLES)[:-1:_HOP_SAMPLES] * _WINDOW)
    # A matrix product would wake BLAS's threads, which then spin on the cores that the transcriber needs.
    mels = np.einsum("mb,tb->mt", _FILTERS, spectra.real**2 + spectra.imag**2)
    levels = np.log10(np.maximum(mels, 1e-10))
    return np.asarray((np.maximum(levels, levels.max() - 8) + 4) / 4, np.float32)


class SmartTurn:
    """Runs on one thread of its own, so that no stream's VAD waits for it."""

    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1, "smart-turn")
        self._opening: Future[None] | None = None
        self._session: onnxruntime.InferenceSession | None = None

    def open(self) -> None:
        """Begin to load the model, unless that has begun. Only `semantic_vad` needs it."""
        self._opening = self._opening or self._thread.submit(self._open_local_or_download)

    async def is_finished(self, samples: Samples) -> bool | None:
        """Return None while there is no model."""
        return await asyncio.wrap_future(self._thread.submit(self._is_finished, samples))

    def _is_finished(self, samples: Samples) -> bool | None:
        if not self._session:
            return None
        with watch_call(_MAX_CALL_SECONDS):
            (probability,) = self._session.run(None, {"input_features": features(samples)[None]})
        return bool(probability.item() > 0.5)

    def _open_local_or_download(self) -> None:
        if local_smart_turn():
            return self._load()
        # A network may hang, and neither a call nor the process's exit may wait for it.
        threading.Thread(target=self._load, name="smart-turn-download", daemon=True).start()

    def _load(self) -> None:
        try:
            with explain_load_errors(file := fetch_smart_turn(), "an ONNX model"):
                self._session = open_session(file, threads=1)
        except SetupError as error:
            log.warning(
                "semantic_vad ends a turn after a fixed silence, since Smart Turn is missing. %s "
                "To get it, run `omnibus pull` or install pipecat-ai, and restart this worker.",
                error,
            )
        else:
            log.info("semantic_vad uses %s", file)
