"""Turns the frames of many streams into sound, each from where it stopped."""

from collections.abc import Generator, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from omnibus.encoders import Samples
from omnibus_services.engine.codec.conv_state import History
from omnibus_services.engine.convolutions import Layer
from omnibus_services.engine.runner.cuda_graph import Replayed, doubling
from omnibus_services.runtime.jobs import Call, Listener

Frame = NDArray[np.float32]  # codes or latents

# Frames in one pass, of all rows. A CPU is fastest while they fit its caches; a GPU only needs the memory.
_CPU_FRAMES, _GPU_FRAMES = 8, 256
_LONGEST_CHUNK_SECONDS = 1.28


class Codec(Protocol):
    history: History
    sample_rate: int
    frame_samples: int
    frame_width: int
    lag: int  # frames that it looks ahead. Its sound is that late, and frames of NaN bring out the end

    def decode(self, slots: Tensor, starts: Tensor, frames: Tensor) -> Tensor:
        """[rows, time, frame_width] to [rows, samples]. `starts` counts each row's frames so far."""


@dataclass(frozen=True)
class Primed:
    """A codec's state after some frames, from which others follow without a seam."""

    tails: Sequence[Tensor] = ()
    frames: int = 0


@dataclass(eq=False)
class Stream:
    slot: int
    decoded: int
    early: int = 0  # samples to come that lie before its start
    begun: bool = False  # whether any of it has been decoded
    pending: list[Frame] = field(default_factory=list)
    sound: list[Samples] = field(default_factory=list)


class Decoding:
    def __init__(self, codec: Codec) -> None:
        self._codec = codec
        self.sample_rate, self.frame_samples = codec.sample_rate, codec.frame_samples
        self._history = history = codec.history
        self._device = history.placement.device
        self._frame_seconds = codec.frame_samples / codec.sample_rate
        self._most = _CPU_FRAMES if self._device.type == "cpu" else _GPU_FRAMES
        longest = min(self._most, round(_LONGEST_CHUNK_SECONDS / self._frame_seconds))
        self.chunks = doubling(1, longest)  # in frames; any other length is decoded as a sum of these
        self._replayed: dict[int, Replayed] = {}
        if history.placement.graphs:
            pool = None
            for size in reversed(self.chunks):
                row = (
                    torch.tensor([history.spare_slot]),
                    torch.tensor([0]),
                    torch.zeros(1, size, codec.frame_width),
                )
                buckets = doubling(1, min(history.spare_slot, self._most // size))
                self._replayed[size] = Replayed(
                    codec.decode, [t.to(self._device) for t in row], buckets, pool
                )
                pool = self._replayed[size].pool

    def begin(self, slot: int, primed: Primed) -> Stream:
        self._history.restore(slot, primed.tails)
        return Stream(slot, primed.frames, self._codec.lag * self.frame_samples)

    def end(self, stream: Stream) -> None:
        stream.pending += [np.full(self._codec.frame_width, np.nan, np.float32)] * self._codec.lag

    def is_due(self, stream: Stream, first_chunk: int, listener: Listener) -> bool:
        """Long chunks are cheaper, so they grow with the audio that the listener has in hand."""
        pending = len(stream.pending)
        if not stream.begun:
            return pending >= first_chunk + self._codec.lag
        seconds = pending * self._frame_seconds / listener.speed
        return pending >= self.chunks[-1] or (
            pending in self.chunks and 2 * seconds >= listener.buffered_seconds
        )

    def state(self, stream: Stream) -> Primed:
        return Primed(self._history.saved(stream.slot), stream.decoded)

    @torch.inference_mode()
    def flush(self, streams: Sequence[Stream]) -> None:
        """Moves all that is `pending` to `sound`."""
        for size in reversed(self.chunks):
            while group := [stream for stream in streams if len(stream.pending) >= size][
                : self._most // size
            ]:
                for stream, samples in zip(group, self._decode(group, size), strict=True):
                    if len(samples) > stream.early:
                        stream.sound.append(samples[stream.early :])
                    stream.early = max(stream.early - len(samples), 0)
                    stream.decoded, stream.begun = stream.decoded + size, True
                    del stream.pending[:size]

    def _decode(self, streams: list[Stream], size: int) -> Samples:
        inputs = (
            torch.tensor([stream.slot for stream in streams]),
            torch.tensor([stream.decoded for stream in streams]),
            torch.from_numpy(np.array([stream.pending[:size] for stream in streams])),
        )
        if self._replayed:
            sound = self._replayed[size](*inputs)
        else:
            sound = self._codec.decode(*(tensor.to(self._device) for tensor in inputs))
        return sound.float().cpu().numpy()


def encoded(
    layers: Layer, history: History, samples: Samples, piece: int
) -> Generator[Call, Any, NDArray[Any]]:
    """Runs a causal encoder over a sample, a `piece` a call, so that the streams that play go on."""

    @torch.inference_mode()
    def run(start: int) -> NDArray[Any]:
        if not start:
            history.restore(history.spare_slot)
        sound = history.placement.put(torch.from_numpy(samples[start : start + piece]))
        return (
            layers(sound[None, :, None], torch.tensor([history.spare_slot], device=sound.device))[0]
            .cpu()
            .numpy()
        )

    frames = []
    for start in range(0, len(samples), piece):
        frames.append((yield Call(run, start)))
    return np.concatenate(frames)
