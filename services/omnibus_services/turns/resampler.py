"""Converts a stream of 16-bit PCM, at any rate and in pieces of any size, to the VAD's samples."""

from contextlib import suppress
from typing import cast

import av
import numpy as np
from av.filter import Graph

from omnibus.encoders import Samples
from omnibus_services.engine.vad import SAMPLE_RATE

_MAX_SAMPLES = 8192  # FFmpeg keeps 30 bytes for each sample of the longest frame that it has had.


class Resampler:
    def __init__(self, sample_rate: int) -> None:
        self.samples_in = 0
        self._sample_rate = sample_rate
        self._odd_byte = b""
        self._graph = graph = Graph()
        graph.threads = 1
        graph.link_nodes(
            graph.add_abuffer(format="s16", layout="mono", sample_rate=sample_rate),
            graph.add("aformat", f"sample_fmts=flt:sample_rates={SAMPLE_RATE}"),
            graph.add("abuffersink"),
        ).configure()

    def feed(self, pcm: bytes) -> Samples:
        pcm = self._odd_byte + pcm
        count = len(pcm) // 2
        self._odd_byte = pcm[2 * count :]
        samples = bytearray()
        for start in range(0, count, _MAX_SAMPLES):
            frame = av.AudioFrame("s16", "mono", min(count - start, _MAX_SAMPLES))
            frame.planes[0].update(pcm[2 * start : 2 * (start + frame.samples)])
            frame.sample_rate, frame.pts = self._sample_rate, self.samples_in
            self.samples_in += frame.samples
            self._graph.push(frame)
            with suppress(BlockingIOError):
                while True:
                    output = cast("av.AudioFrame", self._graph.pull())
                    samples += memoryview(output.planes[0])[: 4 * output.samples]
        return np.frombuffer(samples, np.float32)
