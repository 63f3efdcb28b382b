"""Encodes reference audio for a flow that continues it: as speech tokens, mels and a speaker embedding."""

from collections.abc import Callable, Generator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from omnibus.encoders import Samples
from omnibus_services.engine.codec.decoder import CodecState
from omnibus_services.engine.layers import campplus
from omnibus_services.engine.layers.features import log_mel_spectrogram, resample
from omnibus_services.runtime.jobs import Call
from omnibus_services.voices.voice import ReferenceEncoder

RATE, NUM_MELS, SAMPLES_PER_MEL = 24_000, 80, 480


@dataclass(frozen=True)
class FlowReference(CodecState):
    """It has two mel frames for each speech token. The default is no reference, which the warm-up uses."""

    tokens: Tensor = field(default_factory=lambda: torch.zeros(0, dtype=torch.long))
    mels: Tensor = field(default_factory=lambda: torch.zeros(0, NUM_MELS))
    speaker: Tensor = field(default_factory=lambda: torch.zeros(campplus.WIDTH))


class FlowReferenceEncoder(ReferenceEncoder):
    """Its networks run on the CPU, and off the device thread."""

    sample_rate = RATE

    def __init__(
        self, model: str, folder: Path, tokenize: Callable[[Samples], Tensor], fmax: float | None = None
    ) -> None:
        """`folder` holds CAM++, `tokenize` takes speech at 16 kHz, and the mels end at `fmax`."""
        self.model = model
        self._speaker_encoder, self._tokenize, self._fmax = campplus.CamPlusPlus(folder), tokenize, fmax

    def preprocess(self, samples: Samples) -> FlowReference:
        speech = resample(samples, RATE, campplus.RATE)
        mels = log_mel_spectrogram(
            samples, RATE, NUM_MELS, n_fft=4 * SAMPLES_PER_MEL, hop=SAMPLES_PER_MEL, fmax=self._fmax
        )
        tokens, mels = self.align(self._tokenize(speech), mels)
        return FlowReference(len(tokens), tokens, mels, torch.from_numpy(self._speaker_encoder(speech)))

    def align(self, tokens: Tensor, mels: Tensor) -> tuple[Tensor, Tensor]:
        """Cut the longer of the two, so that each token has two mel frames."""
        length = min(len(tokens), len(mels) // 2)
        return tokens[:length], mels[: 2 * length]

    def encode(self, reference: FlowReference, mode: str) -> Generator[Call, Any, FlowReference]:
        yield from ()
        return reference
