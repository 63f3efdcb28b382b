"""Applies a request's `speed` and `sample_rate` to a stream, alike for every family."""

from contextlib import suppress

import av
import numpy as np
from av.filter import Graph

from omnibus.encoders import Samples


class Shaper:
    """Mono float32 in and out. The output does not depend on how the input is cut into chunks."""

    def __init__(self, model_rate: int, rate: int, speed: float) -> None:
        self._model_rate = model_rate
        self._samples_in = 0
        # atempo keeps the pitch. It goes no slower than half, and skips audio beyond double.
        tempos = [] if speed == 1 else [speed] if 0.5 <= speed <= 2 else [speed**0.5] * 2
        self._graph = graph = Graph()
        graph.threads = 1
        graph.link_nodes(
            graph.add_abuffer(format="flt", layout="mono", sample_rate=model_rate),
            graph.add("asetnsamples", "n=512:pad=0"),  # the filters' edges would show the caller's chunks
            *(graph.add("atempo", str(tempo)) for tempo in tempos),
            graph.add("aresample", str(rate)),
            graph.add("aformat", "sample_fmts=flt"),
            graph.add("abuffersink"),
        ).configure()

    def shape(self, samples: Samples) -> Samples:
        frame = av.AudioFrame.from_ndarray(np.ascontiguousarray(samples)[None], format="flt", layout="mono")
        frame.sample_rate = self._model_rate
        frame.pts = self._samples_in
        self._samples_in += len(samples)
        self._graph.push(frame)
        return self._ready_samples()

    def finish(self) -> Samples:
        self._graph.push(None)
        return self._ready_samples()

    def _ready_samples(self) -> Samples:
        pieces = [np.empty(0, np.float32)]
        with suppress(BlockingIOError, EOFError):
            while True:
                pieces.append(self._graph.pull().to_ndarray()[0].astype(np.float32, copy=False))
        return np.concatenate(pieces)
