"""Implements CosyVoice3's token-to-wav decoder (a flow and a vocoder)."""

from collections.abc import Generator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from omnibus.encoders import Samples
from omnibus_services.engine.codec.decoder import CodecFrame, CodecState
from omnibus_services.engine.codec.padded_batch import BatchedByLength
from omnibus_services.engine.layers.hift import RATE, SAMPLES_PER_MEL, CausalHiFT
from omnibus_services.engine.loading.device import Placement
from omnibus_services.engine.loading.weights import Weights
from omnibus_services.engine.pass_timer import timed
from omnibus_services.runtime.jobs import Call
from omnibus_services.tts.cosyvoice3 import flow
from omnibus_services.tts.flow_reference import FlowReference

# The flow recomputes all that it attends to for each chunk. To bound that work, it starts afresh after this
# many blocks, with the last one or two seconds of speech added to its reference.
SPAN_BLOCKS = 5


@dataclass(frozen=True)
class FlowStep:
    """Holds one row of a solver step, on the host."""

    tokens: Tensor  # These end with the lookahead, if the stream goes on.
    known_mels: Tensor  # The flow continues these.
    speaker: Tensor
    mels: Tensor  # These begin as noise.
    step: int = 0


@dataclass(frozen=True)
class VocoderChunk:
    """Holds one row of a vocoder pass, on the host."""

    mels: Tensor  # These include the context on both sides.
    position: int  # This is where they begin in the stream.
    wanted: slice  # The audio of these is returned.
    cycles: float  # The pitch has made this many cycles before those.


class CosyVoiceCodecDecoder:
    sample_rate, frame_samples = RATE, 2 * SAMPLES_PER_MEL
    block, lookahead, lag = flow.BLOCK_TOKENS, flow.LOOKAHEAD_TOKENS, -(-CausalHiFT.right_context // 2)

    def __init__(self, folder: Path, placement: Placement) -> None:
        weights = Weights(folder / "flow.pt", placement), Weights(folder / "hift.pt", placement.as_fp32)
        self.flow, self.vocoder = flow.CosyVoiceFlow(weights[0]), CausalHiFT(weights[1])
        self._device = placement.device
        for part in weights:
            part.check_all_taken()
        self.flow_steps = BatchedByLength(self._step_flow, placement)
        self.vocoder_passes = BatchedByLength(lambda chunks: self.decode(chunks), placement)

    def begin(self, reference: CodecState) -> "CosyVoiceDecoding":
        assert isinstance(reference, FlowReference)
        return CosyVoiceDecoding(self, reference)

    @timed("Flow step")
    @torch.inference_mode()
    def _step_flow(self, rows: list[FlowStep]) -> list[FlowStep]:
        lengths = [len(row.mels) for row in rows]
        inputs = (
            _pad_to_length([row.mels for row in rows], max(lengths)),
            torch.tensor([row.step for row in rows]),
            _pad_to_length([row.tokens for row in rows], max(lengths) // 2 + self.lookahead, -1),
            _pad_to_length([row.known_mels for row in rows], max(lengths)),
            torch.stack([row.speaker for row in rows]),
            torch.tensor(lengths),
        )
        batch = self.flow.step(*(tensor.to(self._device) for tensor in inputs)).cpu()
        return [
            replace(row, mels=mels[: len(row.mels)], step=row.step + 1)
            for row, mels in zip(rows, batch, strict=True)
        ]

    @timed("Vocoder")
    @torch.inference_mode()
    def decode(self, chunks: list[VocoderChunk]) -> list[tuple[Samples, float]]:
        """Return each chunk's audio, and the cycles that the pitch has made by its end."""
        width = max(chunk.wanted.stop for chunk in chunks) + CausalHiFT.right_context
        inputs = (
            _pad_to_length([chunk.mels for chunk in chunks], width).mT,
            torch.tensor([chunk.position for chunk in chunks]),
            torch.tensor([chunk.wanted.start for chunk in chunks]),
            torch.tensor([chunk.cycles for chunk in chunks], dtype=torch.float64),
        )
        outputs = self.vocoder(*(tensor.to(self._device) for tensor in inputs))
        waveforms, cycles = (tensor.cpu().numpy() for tensor in outputs)
        return [
            (waveform.reshape(width, -1)[chunk.wanted].flatten(), float(row[chunk.wanted.stop - 1]))
            for chunk, waveform, row in zip(chunks, waveforms, cycles, strict=True)
        ]


class CosyVoiceDecoding:
    """Decodes one stream. Spans lie at fixed positions, so the samples do not depend on the chunk sizes."""

    def __init__(self, codec: CosyVoiceCodecDecoder, reference: FlowReference) -> None:
        self._codec, self._reference = codec, reference
        # A longer pass rounds the earlier mels differently, which would shift the phase, so they are kept.
        self.mels = torch.zeros(0, flow.NUM_MELS)
        self._cycles = 0.0

    def decode(
        self, frames: Sequence[CodecFrame], settled: int, start: int, stop: int
    ) -> Generator[Call, Any, Samples]:
        while len(self.mels) < 2 * settled:
            yield from self.extend_mels(frames, settled)
        first = max(2 * start - CausalHiFT.left_context, 0)
        chunk = VocoderChunk(
            self.mels[first:], first, slice(2 * start - first, 2 * stop - first), self._cycles
        )
        result: tuple[Samples, float] = yield self._codec.vocoder_passes.call(chunk, len(chunk.mels))
        samples, self._cycles = result
        return samples

    def extend_mels(self, frames: Sequence[CodecFrame], settled: int) -> Generator[Call, Any, None]:
        """Run the flow up to `settled`, or to the end of the current span."""
        reference, done = self._reference, len(self.mels) // 2
        span, offset = SPAN_BLOCKS * flow.BLOCK_TOKENS, reference.frames % flow.BLOCK_TOKENS
        boundary = (done + offset) // span * span - offset
        known, stop = max(boundary, 0), min(boundary + span, settled)
        # Only whole blocks are left out, so the others keep their bounds.
        first = max(known // flow.BLOCK_TOKENS - 1, 0) * flow.BLOCK_TOKENS
        tokens = torch.from_numpy(np.array(frames[first : stop + flow.LOOKAHEAD_TOKENS])[:, 0]).long()
        skipped = len(reference.mels)
        positions = torch.cat([torch.arange(skipped), skipped + torch.arange(2 * first, 2 * stop)])
        row = FlowStep(
            torch.cat([reference.tokens, tokens]),
            torch.cat([reference.mels, self.mels[2 * first : 2 * known]]),
            reference.speaker,
            self._codec.flow.noise(positions),
        )
        while row.step < flow.STEPS:
            row = yield self._codec.flow_steps.call(row, len(positions))
        self.mels = torch.cat([self.mels, row.mels[2 * (done - stop) :]])


def _pad_to_length(rows: Sequence[Tensor], length: int, value: int = 0) -> Tensor:
    """Stack the rows, each padded or truncated to `length`."""
    return pad_sequence([*rows, rows[0].new_empty(length, *rows[0].shape[1:])], True, value)[:-1, :length]
