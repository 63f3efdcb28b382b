"""One voice's network, run a sentence and then a window at a time."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
from numpy.typing import NDArray

from omnibus_services.tts.piper.graph_split import DURATION_NOISE, LATENT_NOISE, cut
from omnibus_services.tts.piper.kernels import use_direct_kernels
from omnibus_services.tts.piper.sessions import Session, Tensors


@dataclass
class Sentence:
    """An encoded sentence, and how far it has been turned into sound."""

    settings: Tensors  # the speaker and the scales
    prior: Tensors  # the flow's inputs, each [1, channels, frames]
    latent: NDArray[np.float32]  # the flow's output, filled up to `flowed`
    flowed: int = 0
    decoded: int = 0

    @property
    def frames_left(self) -> int:
        return int(self.latent.shape[-1]) - self.decoded


class Network:
    def __init__(self, path: Path) -> None:
        cuts = cut(onnx.load(path))
        self._encoder = Session(cuts.encoder)
        self._flow = Session(use_direct_kernels(cuts.flow))
        self._decoder = Session(use_direct_kernels(cuts.decoder))
        self._latent, self._channels = cuts.latent, cuts.latent_channels
        self._flow_context, self._decoder_context = cuts.flow_context, cuts.decoder_context
        self.samples_per_frame = cuts.samples_per_frame

    def encode(self, ids: list[int], settings: Tensors, noise: np.random.Generator) -> Sentence:
        """All of a sentence's noise is drawn here, so that it cannot depend on the windows."""
        text: Tensors = {
            "input": np.array([ids], np.int64),
            "input_lengths": np.array([len(ids)], np.int64),
            DURATION_NOISE: noise.standard_normal((1, 2, len(ids)), np.float32),
        }
        prior = self._encoder.run(settings | text)
        shape = (1, self._channels, max(tensor.shape[-1] for tensor in prior.values()))
        prior[LATENT_NOISE] = noise.standard_normal(shape, np.float32)
        return Sentence(settings, prior, np.empty(shape, np.float32))

    def decode(self, sentence: Sentence, frames: int) -> NDArray[np.float32]:
        """The samples of the sentence's next frames."""
        start, stop = sentence.decoded, sentence.decoded + min(frames, sentence.frames_left)
        left, right = max(start - self._decoder_context, 0), stop + self._decoder_context
        self._flow_up_to(sentence, min(right, sentence.latent.shape[-1]))
        (samples,) = self._decoder.run(
            sentence.settings | {self._latent: sentence.latent[..., left:right]}
        ).values()
        sentence.decoded = stop
        return samples.reshape(-1, self.samples_per_frame)[start - left : stop - left].ravel()

    def _flow_up_to(self, sentence: Sentence, stop: int) -> None:
        start = sentence.flowed
        if stop > start:
            left, right = max(start - self._flow_context, 0), stop + self._flow_context
            window = {name: tensor[..., left:right] for name, tensor in sentence.prior.items()}
            (latent,) = self._flow.run(sentence.settings | window).values()
            sentence.latent[..., start:stop] = latent[..., start - left : stop - left]
            sentence.flowed = stop
