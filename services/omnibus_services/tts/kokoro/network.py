"""Runs Kokoro's graph as two parts: the encoder on a whole sentence, and the decoder on some of its frames.

The encoder predicts the durations, the pitch and the harmonic source. So wherever the frames are cut, their
rhythm, intonation and phase carry on. The split points are found from the graph's structure.
"""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnxruntime import InferenceSession, RunOptions

from omnibus.encoders import Samples
from omnibus.errors import invalid_field
from omnibus_services.tts.graphs.fourier import use_fourier_convolutions
from omnibus_services.tts.graphs.graph import Graph
from omnibus_services.tts.kokoro.rewrites import fuse_norms

SAMPLE_RATE = 24_000
SAMPLES_PER_FRAME = 600
FRAME_RATE = SAMPLE_RATE / SAMPLES_PER_FRAME
LEAD_FRAMES = 2  # A sound is heard this long before its token starts.
_DB_PER_ENERGY = 4.7  # A unit of the predicted energy changes the audio's level by this much.


@dataclass(frozen=True)
class EncodedSentence:
    """The model puts a token of silence before the phonemes, and one after them."""

    style: NDArray[np.float32]
    ends: NDArray[np.int64]  # Each token ends at this frame.
    features: NDArray[np.float32]  # This is [1, channels, frames].
    pitch: NDArray[np.float32]  # This and the next are [1, 1, 2 * frames].
    energy: NDArray[np.float32]
    source: NDArray[np.float32]  # This is [1, samples, 1].

    @property
    def frames(self) -> int:
        return int(self.features.shape[-1])

    @property
    def decibels(self) -> NDArray[np.float64]:
        """Return each frame's predicted level, relative to the loudest."""
        levels = _DB_PER_ENERGY * self.energy.reshape(-1, 2).max(1).astype(np.float64)
        return np.asarray(levels - levels.max())

    def select(self, frames: NDArray[np.int64]) -> "EncodedSentence":
        """Return what the decoder needs for these frames alone."""
        halves = (2 * frames[:, None] + np.arange(2)).ravel()
        return replace(
            self,
            features=self.features.take(frames, -1),
            pitch=self.pitch.take(halves, -1),
            energy=self.energy.take(halves, -1),
            source=self.source.reshape(-1, SAMPLES_PER_FRAME)[frames].reshape(1, -1, 1),
        )


class KokoroNetwork:
    def __init__(self, path: Path, threads: int) -> None:
        graph = Graph.of(onnx.load(path))
        ends, *self._boundary = _split_points(graph)
        # The encoder stays as it is, since a rounding error in the pitch would add up in the source's phase.
        encoder = graph.part([], [ends, *self._boundary])
        decoder = use_fourier_convolutions(fuse_norms(graph.part(self._boundary, graph.outputs[:1])))
        del graph
        # One part's threads must not spin on the cores while the other part runs.
        config = {"session.force_spinning_stop": "1"}
        self._encoder, self._decoder = (part.open(threads, config) for part in (encoder, decoder))

    def encode(
        self, ids: list[int], style: NDArray[np.float32], options: RunOptions | None = None
    ) -> EncodedSentence:
        style = np.ascontiguousarray(style[None])
        tokens, speed = np.array([[0, *ids, 0]], np.int64), np.ones(1, np.float32)
        inputs: dict[str, NDArray[Any]] = {"input_ids": tokens, "style": style, "speed": speed}
        return EncodedSentence(style, *_run(self._encoder, inputs, options))

    def decode(self, sentence: EncodedSentence, options: RunOptions | None = None) -> Samples:
        tensors = (sentence.features, sentence.pitch, sentence.energy, sentence.source)
        inputs = dict(zip(self._boundary, tensors, strict=True), style=sentence.style)
        return _run(self._decoder, inputs, options)[0].ravel()


def _run(
    session: InferenceSession, inputs: dict[str, NDArray[Any]], options: RunOptions | None
) -> list[NDArray[Any]]:
    outputs: list[NDArray[Any]] = session.run(None, inputs, options)
    if not all(np.isfinite(output).all() for output in outputs):
        raise invalid_field(
            "voice", "The model makes no sound of this embedding. Use a row of a Kokoro voice."
        )
    return outputs


def _split_points(graph: Graph) -> list[str]:
    """Return the names of the tokens' ends, the features, the pitch, the energy and the source."""
    nodes = graph.nodes
    kinds = [node.op_type for node in nodes]
    convolved = {node.output[0]: node.input[0] for node in nodes if node.op_type == "Conv"}
    # The decoder starts by joining the features to a convolution of the pitch and one of the energy.
    features, *curves = next(
        node.input
        for node in nodes
        if node.op_type == "Concat" and [name in convolved for name in node.input] == [False, True, True]
    )
    source = [node for node in nodes[: kinds.index("STFT")] if node.op_type == "Tanh"][-1].output[0]
    ends = nodes[kinds.index("CumSum", kinds.index("Round"))].output[0]
    return [ends, features, *(convolved[name] for name in curves), source]
