"""Decodes the frames of many streams into audio with a stateful codec, a chunk at a time."""

import logging
import traceback
from collections.abc import Generator, Sequence
from functools import cache, partial
from typing import Any, Protocol, cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from omnibus.encoders import Samples
from omnibus_services.engine.codec.conv_state import ConvState
from omnibus_services.engine.codec.decoder import CodecState, DecoderStream, join_chunks
from omnibus_services.engine.convolutions import Layer
from omnibus_services.engine.pass_timer import timed
from omnibus_services.engine.runner.cuda_graph import CudaGraphRunner, doubling_buckets
from omnibus_services.engine.runner.transfer import Download, InputLayout
from omnibus_services.runtime.jobs import Call, Listener
from omnibus_services.spec import is_out_of_memory

# One pass decodes at most this many frames over all rows. A CPU is fastest while they fit its caches.
_CPU_FRAMES, _GPU_FRAMES = 8, 256
_LONGEST_CHUNK_SECONDS = 1.28

log = logging.getLogger(__name__)


class Codec(Protocol):
    conv_state: ConvState
    sample_rate: int
    frame_samples: int
    frame_width: int
    # It looks this many frames ahead, so its audio is that late. Frames of NaN flush the end of a stream.
    lag: int

    def decode(self, slots: Tensor, starts: Tensor, frames: Tensor) -> Tensor:
        """Map [rows, time, frame_width] to [rows, samples]. `starts` counts each row's earlier frames."""


class StreamingDecoder:
    """Runs the codec within the decode step, so that all streams wait for one call and stay in one batch."""

    def __init__(self, codec: Codec, shortest_chunk: int = 1) -> None:
        """`shortest_chunk` holds once a stream plays, for a codec whose short passes cost as much as long."""
        self.codec, self._shortest_chunk = codec, shortest_chunk
        self.min_first_chunk = 0
        self.sample_rate, self.frame_samples = codec.sample_rate, codec.frame_samples
        self._placement = placement = codec.conv_state.placement
        self.frame_seconds = codec.frame_samples / codec.sample_rate
        self.max_frames = _CPU_FRAMES if placement.device.type == "cpu" else _GPU_FRAMES
        longest = min(self.max_frames, round(_LONGEST_CHUNK_SECONDS / self.frame_seconds))
        self.chunk_sizes = doubling_buckets(1, longest)  # Any other length is decoded as a sum of these.
        self._graphs: dict[int, CudaGraphRunner] = {}
        if placement.graphs:
            pool = None
            for size in reversed(self.chunk_sizes):
                layout = self._layout(size)
                padding = layout.pack(layout.records(1), placement.device).to(placement.device)
                buckets = doubling_buckets(1, min(codec.conv_state.num_slots, self.max_frames // size))
                self._graphs[size] = CudaGraphRunner(partial(self._run, layout), [padding], buckets, pool)
                pool = self._graphs[size].pool

    def open(self, slot: int, codec_state: CodecState, listener: Listener, first_chunk: int) -> DecoderStream:
        self.codec.conv_state.restore(slot, codec_state)
        return _Stream(self, slot, codec_state, listener, first_chunk)

    def decode_due(self, streams: Sequence[DecoderStream]) -> None:
        due = []
        for stream in cast("Sequence[_Stream]", streams):
            pending = len(stream.frames) - stream.decoded
            if stream.ended:
                stream.due = pending
            elif stream.launched:  # Its next chunk is sized once the listener has this one.
                stream.release()
            elif self._is_due(stream, pending):
                stream.due = pending
            if stream.due and not stream.error:
                due.append(stream)
        if any(stream.is_newcomer for stream in due):
            due = [stream for stream in due if not stream.can_wait]
        while remaining := [stream for stream in due if stream.due and not stream.error]:
            self._decode_next(remaining)
        for stream in due:
            # The others are collected in the next step, so that the host does not wait for the device.
            if stream.is_newcomer or self._placement.can_sync:
                stream.release()

    def _is_due(self, stream: "_Stream", pending: int) -> bool:
        longest = self.chunk_sizes[-1]
        if pending < self._shortest_chunk and stream.decoded and not stream.is_newcomer:
            return False
        if stream.decoded and pending < longest and pending not in self.chunk_sizes:
            return stream.is_newcomer and stream.fills_chunk(pending, longest)
        return stream.fills_chunk(pending - stream.frames_to_skip, longest)

    def _decode_next(self, streams: list["_Stream"]) -> None:
        """Launch one pass, for newcomers if there are any."""
        streams.sort(key=lambda stream: (not stream.is_newcomer, -stream.due))
        max_frames = min(stream.max_frames for stream in streams)

        def size_for(stream: _Stream) -> int:
            return max(size for size in self.chunk_sizes if size <= min(stream.due, max_frames))

        size = size_for(streams[0])
        group = [stream for stream in streams if size_for(stream) == size][: max_frames // size]
        try:
            download = self._launch(group, size)
        except Exception as error:
            traceback.clear_frames(error.__traceback__)  # Their tensors may be what filled the device.
            self._recover(group, size, error)
            return
        for row, stream in enumerate(group):
            skipped = min(stream.frames_to_skip, size)
            if skipped < size:
                stream.launched.append((download, row, skipped * self.frame_samples))
            stream.frames_to_skip -= skipped
            stream.decoded += size
            stream.due -= size

    def _recover(self, streams: list["_Stream"], size: int, error: Exception) -> None:
        """After running out of memory, go on in passes of half the size. Any other error is final."""
        max_frames = len(streams) * size // 2
        if is_out_of_memory(error) and max_frames:
            log.warning("The codec ran out of memory, and goes on with %d frames a pass.", max_frames)
            for stream in streams:
                stream.rewind(max_frames)
        else:
            for stream in streams:
                stream.error, stream.ready = error, True

    @timed("Codec, {1}-frame chunks")
    @torch.inference_mode()
    def _launch(self, streams: list["_Stream"], size: int) -> Download:
        layout, device = self._layout(size), self._placement.device
        records = layout.records(len(streams))
        records["slots"] = [stream.slot for stream in streams]
        records["starts"] = [stream.start.frames + stream.decoded for stream in streams]
        records["frames"] = [stream.frames[stream.decoded : stream.decoded + size] for stream in streams]
        packed = layout.pack(records, device)
        if self._graphs:
            return Download(self._graphs[size](packed))
        return Download(self._run(layout, packed.to(device, non_blocking=True)))

    def _run(self, layout: InputLayout, packed: Tensor) -> Tensor:
        inputs = layout.unpack(packed)
        return self.codec.decode(inputs["slots"], inputs["starts"], inputs["frames"]).float()

    def _layout(self, size: int) -> InputLayout:
        return _input_layout(self.codec.conv_state.padding_slot, size, self.codec.frame_width)


@cache
def _input_layout(padding_slot: int, size: int, frame_width: int) -> InputLayout:
    frames = np.zeros((size, frame_width), np.float32)
    return InputLayout({"slots": np.int64(padding_slot), "starts": np.int64(0), "frames": frames})


class _Stream(DecoderStream):
    def __init__(
        self, decoder: StreamingDecoder, slot: int, start: CodecState, listener: Listener, first_chunk: int
    ) -> None:
        super().__init__(listener, first_chunk, decoder.frame_seconds)
        self.slot, self.start = slot, start
        self.due = 0  # This many frames are to be decoded next.
        self.frames_to_skip = decoder.codec.lag  # Their audio precedes the stream, or was sent before.
        self.max_frames = decoder.max_frames
        self.error: Exception | None = None
        # A chunk is the audio of a pass, the stream's row in it, and its first sample.
        self.launched: list[tuple[Download, int, int]] = []
        self._released: list[tuple[Download, int, int]] = []
        self._decoder, self._codec = decoder, decoder.codec

    @property
    def can_wait(self) -> bool:
        """A chunk gives way to newcomers until the listener's buffer is no longer than the chunk."""
        if self.ended or self.is_newcomer:
            return False
        return self.listener.buffered_seconds > self.seconds(self.due)

    def end(self) -> None:
        if self.frames and not self.ended:
            self.add([np.full(self._codec.frame_width, np.nan, np.float32)] * self._codec.lag)
        super().end()

    def release(self) -> None:
        """Let `take` return the chunks that have been launched."""
        if self.launched:
            self._released += self.launched
            self.launched, self.ready = [], True

    def rewind(self, max_frames: int) -> None:
        """A failed pass has updated only some layers, so decode all frames again and skip their audio."""
        self._codec.conv_state.restore(self.slot, self.start)
        self.frames_to_skip += self.decoded
        self.due += self.decoded
        self.decoded, self.max_frames = 0, max_frames

    def take(self) -> Generator[Call, Any, Samples | None]:
        yield from ()
        if self.ended:
            self.release()
        if self.error:
            raise self.error
        chunks, self._released, self.ready = self._released, [], False
        return join_chunks([download.result()[row, first:] for download, row, first in chunks])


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
