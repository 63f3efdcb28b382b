"""Implements one voice's network, which encodes a whole sentence and then decodes it chunk by chunk."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
from numpy.typing import NDArray

from omnibus_services.tts.piper.graph_split import DURATION_NOISE, LATENT_NOISE, split_graph
from omnibus_services.tts.piper.kernels import use_direct_kernels
from omnibus_services.tts.piper.sessions import PiperSession, Tensors


@dataclass
class EncodedSentence:
    """Holds a sentence's encoder outputs, and how far the flow and the decoder have got through them."""

    voice_inputs: Tensors  # These are the speaker id and the scales.
    durations: NDArray[np.float32]  # Each phoneme id lasts this many frames.
    prior: Tensors  # These are the flow's inputs, each [1, channels, frames].
    latent: NDArray[np.float32]  # This is the flow's output, filled up to `latent_frames`.
    latent_frames: int = 0
    decoded_frames: int = 0

    @property
    def frames_left(self) -> int:
        return int(self.latent.shape[-1]) - self.decoded_frames


class PiperNetwork:
    def __init__(self, path: Path) -> None:
        parts = split_graph(onnx.load(path))
        self._encoder = PiperSession(parts.encoder)
        self._flow = PiperSession(use_direct_kernels(parts.flow))
        self._decoder = PiperSession(use_direct_kernels(parts.decoder))
        self._durations = parts.durations
        self._latent, self._channels = parts.latent, parts.latent_channels
        self._flow_context, self._decoder_context = parts.flow_context, parts.decoder_context
        self.samples_per_frame = parts.samples_per_frame

    def encode(self, ids: list[int], voice_inputs: Tensors, noise: np.random.Generator) -> EncodedSentence:
        """Run the text encoder. All the noise is drawn here, so that chunk sizes cannot change it."""
        text: Tensors = {
            "input": np.array([ids], np.int64),
            "input_lengths": np.array([len(ids)], np.int64),
            DURATION_NOISE: noise.standard_normal((1, 2, len(ids)), np.float32),
        }
        prior = self._encoder.run(voice_inputs | text)
        durations = prior.pop(self._durations).ravel()
        shape = (1, self._channels, max(tensor.shape[-1] for tensor in prior.values()))
        prior[LATENT_NOISE] = noise.standard_normal(shape, np.float32)
        return EncodedSentence(voice_inputs, durations, prior, np.empty(shape, np.float32))

    def decode(self, sentence: EncodedSentence, frames: int) -> NDArray[np.float32]:
        """Return the samples of the sentence's next frames."""
        start, stop = sentence.decoded_frames, sentence.decoded_frames + min(frames, sentence.frames_left)
        left, right = max(start - self._decoder_context, 0), stop + self._decoder_context
        self._run_flow(sentence, min(right, sentence.latent.shape[-1]))
        (samples,) = self._decoder.run(
            sentence.voice_inputs | {self._latent: sentence.latent[..., left:right]}
        ).values()
        sentence.decoded_frames = stop
        return samples.reshape(-1, self.samples_per_frame)[start - left : stop - left].ravel()

    def _run_flow(self, sentence: EncodedSentence, stop: int) -> None:
        start = sentence.latent_frames
        if stop > start:
            left, right = max(start - self._flow_context, 0), stop + self._flow_context
            chunk = {name: tensor[..., left:right] for name, tensor in sentence.prior.items()}
            (latent,) = self._flow.run(sentence.voice_inputs | chunk).values()
            sentence.latent[..., start:stop] = latent[..., start - left : stop - left]
            sentence.latent_frames = stop
