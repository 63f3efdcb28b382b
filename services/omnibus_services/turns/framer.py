"""Cuts a stream of 16-bit PCM, at any rate and in pieces of any size, into the VAD's frames."""

from contextlib import suppress

import av
import numpy as np
from av.filter import Graph

from omnibus.encoders import Samples
from omnibus_services.engine.vad import SAMPLE_RATE, VAD_FRAME_SAMPLES


class Framer:
    def __init__(self, sample_rate: int) -> None:
        self.samples_in = 0
        self._sample_rate = sample_rate
        self._odd_byte = b""
        self._pending = np.zeros(0, np.float32)
        self._graph = graph = Graph()
        graph.threads = 1
        graph.link_nodes(
            graph.add_abuffer(format="s16", layout="mono", sample_rate=sample_rate),
            graph.add("aformat", f"sample_fmts=flt:sample_rates={SAMPLE_RATE}"),
            graph.add("abuffersink"),
        ).configure()

    def feed(self, pcm: bytes) -> Samples:
        """Return the frames that `pcm` completes, with the shape `[frames, VAD_FRAME_SAMPLES]`."""
        pcm = self._odd_byte + pcm
        count = len(pcm) // 2
        self._odd_byte = pcm[2 * count :]
        chunks = [self._pending]
        if count:
            frame = av.AudioFrame("s16", "mono", count)
            frame.planes[0].update(pcm[: 2 * count])
            frame.sample_rate, frame.pts = self._sample_rate, self.samples_in
            self.samples_in += count
            self._graph.push(frame)
            with suppress(BlockingIOError):
                while True:
                    chunks.append(self._graph.pull().to_ndarray()[0])
        audio = np.concatenate(chunks)
        whole = len(audio) - len(audio) % VAD_FRAME_SAMPLES
        self._pending = audio[whole:].copy()
        return audio[:whole].reshape(-1, VAD_FRAME_SAMPLES)
