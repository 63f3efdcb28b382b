"""Continuous batching of speech: a job reads its prompt, and then each of its frames is a shared step."""

from collections.abc import Callable, Generator, Hashable, Sequence
from dataclasses import dataclass, field
from itertools import compress
from typing import Any, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from omnibus.protocol.frames import Audio
from omnibus_services.engine.codec.streaming import Decoding, Frame, Primed
from omnibus_services.engine.codec.token2wav import Redecoding
from omnibus_services.engine.kvcache.attention import CachedBatch
from omnibus_services.engine.kvcache.pool import KVCache
from omnibus_services.engine.kvcache.prefix_cache import Slot, Slots
from omnibus_services.engine.loading.device import Placement, finite
from omnibus_services.engine.runner.model_runner import Reader, Stepper
from omnibus_services.runtime.jobs import Batched, Call, Listener

# What a step says of the frame that it made.
GOES_ON, LAST_FRAME, NO_FRAME = 0, 1, 2


class FrameModel(Protocol):
    """`read` and `step` are captured as graphs, so they take nothing from the host and read nothing back."""

    cache: KVCache
    read_padding: list[Tensor]  # one position of each input
    step_padding: list[Tensor]  # one row of each input

    def begin(self, slot: int) -> None:
        """Forget what the slot's last sequence left outside the cache, if anything."""
        return

    def read(self, batch: CachedBatch, *inputs: Any) -> Tensor:
        """Some positions of one prompt, [1, positions, ...], into the cache."""

    def step(self, batch: CachedBatch, *inputs: Any) -> Tensor:
        """One position of each row. Gives float32 rows: what it says of the frame, and then the frame.

        An overflow must show in its row.
        """


@dataclass(frozen=True)
class Utterance:
    """The prompt's last position is not in `prompt`: it is what `feed` gives for the first step."""

    prompt: Sequence[Tensor]  # the inputs of `read`, by position
    keys: Sequence[Hashable]  # by position too: prompts share their cached start as far as these are equal
    # The inputs of `step`, given the rows that steps have made.
    feed: Callable[[list[Frame]], Sequence[NDArray[Any]]]
    limit: int  # more frames than the text can need
    primed: Primed = field(default_factory=Primed)
    # Those that the last row completes.
    frames_of: Callable[[list[Frame]], Sequence[Frame]] = lambda rows: rows[-1:]


@dataclass(frozen=True)
class Spoken:
    frames: list[Frame]
    cut: bool
    codec_state: Primed  # if it was asked for


@dataclass
class _Take:
    utterance: Utterance
    slot: Slot
    stream: Any  # its decoding's
    listener: Listener
    first_chunk: int
    room: int  # for steps, in the cache
    rows: list[Frame] = field(default_factory=list)
    frames: list[Frame] = field(default_factory=list)
    ended: bool = False

    @property
    def over(self) -> bool:
        return self.ended or len(self.frames) >= self.utterance.limit or len(self.rows) >= self.room


class FrameEngine:
    def __init__(self, model: FrameModel, decoding: Decoding | Redecoding, placement: Placement) -> None:
        self.slots = model.cache.spare_slot
        self.context = model.cache.context
        self.sample_rate = decoding.sample_rate
        self.frame_rate = decoding.sample_rate / decoding.frame_samples
        self._model = model
        self._slots = Slots(self.slots)
        self._reader = Reader(model.read, model.cache, placement, model.read_padding)
        self._stepper = Stepper(model.step, model.cache, placement, model.step_padding)
        self._decoding = decoding
        # The codec runs within the step, so that all streams wait for the same call and none sits out.
        self._advance = Batched(self._advance_all, max_batch=self.slots, stateless=False)

    def speak(
        self,
        utterance: Utterance,
        listener: Listener,
        first_chunk: int = 1,
        keep_state: bool = False,
        aloud: bool = True,
    ) -> Generator[Call | Audio, Any, Spoken]:
        """For `yield from` in a job. Unless `aloud`, it yields no sound, but is scheduled as if it did."""
        with self._slots.claimed(utterance.keys, self._model.cache.copy) as slot:
            self._model.begin(slot.index)
            stream: Any = self._decoding.begin(slot.index, utterance.primed)
            take = _Take(utterance, slot, stream, listener, first_chunk, self.context - len(utterance.keys))
            while len(slot.held) < len(utterance.keys):
                yield Call(self._read_chunk, take)
            while not take.over:
                if not (yield Call(self._advance, take)):
                    raise self._model.cache.overflowed(slot)
                if stream.sound:
                    sound = finite(np.concatenate(stream.sound), "Serve it in a wider --dtype.")
                    stream.sound = []
                    if aloud:
                        yield Audio(samples=sound, sample_rate=self.sample_rate)
                    else:
                        listener.give(len(sound) / self.sample_rate)
            return Spoken(
                take.frames, not take.ended, self._decoding.state(stream) if keep_state else Primed()
            )

    def _read_chunk(self, take: _Take) -> None:
        start = len(take.slot.held)
        span = slice(start, start + self._reader.chunk)
        self._reader(take.slot.index, start, *(tensor[span] for tensor in take.utterance.prompt))
        take.slot.held += take.utterance.keys[span]

    def _advance_all(self, takes: list[_Take]) -> list[bool]:
        """For each, whether its numbers are finite."""
        inputs = zip(*(take.utterance.feed(take.rows) for take in takes), strict=True)
        made = self._stepper(
            [take.slot.index for take in takes],
            [len(take.slot.held) + len(take.rows) for take in takes],
            *(torch.from_numpy(np.stack(rows)) for rows in inputs),
        )
        rows = made.cpu().numpy()  # the step's one copy to the host
        are_finite: list[bool] = np.isfinite(rows).all(1).tolist()
        for take, row in compress(zip(takes, rows, strict=True), are_finite):
            take.ended = bool(row[0] != GOES_ON)
            if row[0] != NO_FRAME:
                take.rows.append(row[1:].copy())
                frames, room = take.utterance.frames_of(take.rows), take.utterance.limit - len(take.frames)
                take.frames += frames[:room]
                take.stream.pending += frames[:room]
                take.ended &= len(frames) <= room
            if take.over and take.frames:
                self._decoding.end(take.stream)
        is_due = self._decoding.is_due
        self._decoding.flush(
            [t.stream for t in takes if t.over or is_due(t.stream, t.first_chunk, t.listener)]
        )
        return are_finite
