"""Decodes the frames of many streams into audio with a stateful codec, a chunk at a time."""

from collections.abc import Generator, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from omnibus.encoders import Samples
from omnibus_services.engine.codec.conv_state import ConvState
from omnibus_services.engine.convolutions import Layer
from omnibus_services.engine.runner.cuda_graph import CudaGraphRunner, doubling_buckets
from omnibus_services.runtime.jobs import Call, Listener

CodecFrame = NDArray[np.float32]  # A frame holds one code for each codebook, or a latent vector.

# One pass decodes at most this many frames over all rows. A CPU is fastest while they fit its caches.
_CPU_FRAMES, _GPU_FRAMES = 8, 256
_LONGEST_CHUNK_SECONDS = 1.28


class Codec(Protocol):
    conv_state: ConvState
    sample_rate: int
    frame_samples: int
    frame_width: int
    # It looks this many frames ahead, so its audio is that late. Frames of NaN flush the end of a stream.
    lag: int

    def decode(self, slots: Tensor, starts: Tensor, frames: Tensor) -> Tensor:
        """Map [rows, time, frame_width] to [rows, samples]. `starts` counts each row's earlier frames."""


@dataclass(frozen=True)
class CodecState:
    """A codec's state after some frames lets a stream continue from there without a seam."""

    buffers: Sequence[Tensor] = ()
    frames: int = 0


@dataclass(eq=False)
class CodecStream:
    slot: int
    decoded: int
    samples_to_skip: int = 0  # The codec's lag puts these before the start of the audio.
    started: bool = False
    pending: list[CodecFrame] = field(default_factory=list)
    audio: list[Samples] = field(default_factory=list)


class StreamingDecoder:
    def __init__(self, codec: Codec) -> None:
        self._codec = codec
        self.sample_rate, self.frame_samples = codec.sample_rate, codec.frame_samples
        self._conv_state = conv_state = codec.conv_state
        self._device = conv_state.placement.device
        self._frame_seconds = codec.frame_samples / codec.sample_rate
        self._max_frames = _CPU_FRAMES if self._device.type == "cpu" else _GPU_FRAMES
        longest = min(self._max_frames, round(_LONGEST_CHUNK_SECONDS / self._frame_seconds))
        self.chunk_sizes = doubling_buckets(1, longest)  # Any other length is decoded as a sum of these.
        self._graphs: dict[int, CudaGraphRunner] = {}
        if conv_state.placement.graphs:
            pool = None
            for size in reversed(self.chunk_sizes):
                row = (
                    torch.tensor([conv_state.padding_slot]),
                    torch.tensor([0]),
                    torch.zeros(1, size, codec.frame_width),
                )
                buckets = doubling_buckets(1, min(conv_state.num_slots, self._max_frames // size))
                self._graphs[size] = CudaGraphRunner(
                    codec.decode, [t.to(self._device) for t in row], buckets, pool
                )
                pool = self._graphs[size].pool

    def begin(self, slot: int, codec_state: CodecState) -> CodecStream:
        self._conv_state.restore(slot, codec_state.buffers)
        return CodecStream(slot, codec_state.frames, self._codec.lag * self.frame_samples)

    def end(self, stream: CodecStream) -> None:
        stream.pending += [np.full(self._codec.frame_width, np.nan, np.float32)] * self._codec.lag

    def should_decode(self, stream: CodecStream, first_chunk: int, listener: Listener) -> bool:
        """Long chunks are cheaper, so the chunk size grows with the listener's buffer."""
        pending = len(stream.pending)
        if not stream.started:
            return pending >= first_chunk + self._codec.lag
        seconds = pending * self._frame_seconds / listener.speed
        return pending >= self.chunk_sizes[-1] or (
            pending in self.chunk_sizes and 2 * seconds >= listener.buffered_seconds
        )

    def state(self, stream: CodecStream) -> CodecState:
        return CodecState(self._conv_state.save(stream.slot), stream.decoded)

    @torch.inference_mode()
    def flush(self, streams: Sequence[CodecStream]) -> None:
        """Decode all `pending` frames into `audio`."""
        for size in reversed(self.chunk_sizes):
            while group := [stream for stream in streams if len(stream.pending) >= size][
                : self._max_frames // size
            ]:
                for stream, samples in zip(group, self._decode(group, size), strict=True):
                    if len(samples) > stream.samples_to_skip:
                        stream.audio.append(samples[stream.samples_to_skip :])
                    stream.samples_to_skip = max(stream.samples_to_skip - len(samples), 0)
                    stream.decoded, stream.started = stream.decoded + size, True
                    del stream.pending[:size]

    def _decode(self, streams: list[CodecStream], size: int) -> Samples:
        inputs = (
            torch.tensor([stream.slot for stream in streams]),
            torch.tensor([stream.decoded for stream in streams]),
            torch.from_numpy(np.array([stream.pending[:size] for stream in streams])),
        )
        if self._graphs:
            audio = self._graphs[size](*inputs)
        else:
            audio = self._codec.decode(*(tensor.to(self._device) for tensor in inputs))
        return audio.float().cpu().numpy()


def encode_in_chunks(
    layers: Layer, conv_state: ConvState, samples: Samples, chunk_samples: int
) -> Generator[Call, Any, NDArray[Any]]:
    """Run a causal encoder over a recording, one chunk a call, so that other streams keep playing."""

    @torch.inference_mode()
    def run(start: int) -> NDArray[Any]:
        if not start:
            conv_state.restore(conv_state.padding_slot)
        audio = conv_state.placement.put(torch.from_numpy(samples[start : start + chunk_samples]))
        return (
            layers(audio[None, :, None], torch.tensor([conv_state.padding_slot], device=audio.device))[0]
            .cpu()
            .numpy()
        )

    frames = []
    for start in range(0, len(samples), chunk_samples):
        frames.append((yield Call(run, start)))
    return np.concatenate(frames)
