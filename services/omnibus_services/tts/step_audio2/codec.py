"""Implements Step-Audio 2's token-to-wav decoder, and its reference encoder."""

from collections.abc import Generator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from omnibus_services.engine.codec.padded_batch import PaddedBatch
from omnibus_services.engine.codec.segments import Decoding
from omnibus_services.engine.layers.hift import RATE, SAMPLES_PER_MEL, CentredHiFT
from omnibus_services.engine.layers.s3_tokenizer import OnnxS3Tokenizer
from omnibus_services.engine.loading.device import Placement, make_generator
from omnibus_services.engine.loading.weights import Weights
from omnibus_services.runtime.jobs import Call
from omnibus_services.tts.flow_reference import FlowReference, FlowReferenceEncoder
from omnibus_services.tts.step_audio2.files import SPEECH_TOKENIZER
from omnibus_services.tts.step_audio2.flow import MELS_PER_TOKEN, STEPS, StepAudioEncoder, StepAudioFlow


class StepAudioCodec:
    sample_rate, frame_samples = RATE, MELS_PER_TOKEN * SAMPLES_PER_MEL

    def __init__(self, folder: Path, placement: Placement) -> None:
        placement = placement.as_fp32  # Its makers run both in float32.
        flow, hift = Weights(folder / "flow.pt", placement), Weights(folder / "hift.pt", placement)
        encoder = StepAudioEncoder(flow)
        self.num_codes = encoder.num_codes
        self._encode = PaddedBatch(encoder, placement, "Flow encoder")
        self._step = PaddedBatch(StepAudioFlow(flow), placement, "Flow step")
        self._vocoder = CentredHiFT(hift)
        for weights in (flow, hift):
            weights.check_all_taken()

    def decode(self, frames: Tensor, reference: FlowReference) -> Decoding:
        yield from self._vocoder((yield from self.generate_mels(frames, reference)))

    def generate_mels(self, frames: Tensor, reference: FlowReference) -> Generator[Call, Any, Tensor]:
        """The flow continues the reference's mels, which is how it takes on the voice."""
        tokens = torch.cat([reference.tokens, frames[:, 0].long()])
        length, known = MELS_PER_TOKEN * len(tokens), len(reference.mels)
        encoded = yield from self._encode(length, tokens=tokens, speaker=reference.speaker)
        conditions = torch.cat([encoded, pad(reference.mels, (0, 0, 0, length - known))], 1)
        mels = torch.randn(length, reference.mels.shape[1], generator=make_generator(reference.seed))
        for step in torch.arange(STEPS):
            mels = yield from self._step(length, mels=mels, conditions=conditions, step=step)
        return mels[known:]


class StepAudioReferenceEncoder(FlowReferenceEncoder):
    def __init__(self, model: str, folder: Path) -> None:
        super().__init__(model, folder, OnnxS3Tokenizer(folder / SPEECH_TOKENIZER), fmax=8000)

    def align(self, tokens: Tensor, mels: Tensor) -> tuple[Tensor, Tensor]:
        """Keep every token, and repeat the last mel frame if they need more."""
        return tokens, mels[torch.arange(MELS_PER_TOKEN * len(tokens)).clamp(max=len(mels) - 1)]
