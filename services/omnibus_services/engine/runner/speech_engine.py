"""Continuous batching for speech: a job prefills its prompt in chunks, then shares each decode step."""

from collections.abc import Callable, Generator, Hashable, Sequence
from dataclasses import dataclass, field
from itertools import compress
from typing import Any, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from omnibus.protocol.frames import Audio
from omnibus_services.engine.codec.decoder import CodecFrame, CodecState, Decoder, DecoderStream
from omnibus_services.engine.kvcache.attention import CachedAttention
from omnibus_services.engine.kvcache.pool import KVCache
from omnibus_services.engine.kvcache.prefix_cache import CacheSlot, PrefixCache
from omnibus_services.engine.loading.device import Placement
from omnibus_services.engine.runner.model_runner import DecodeRunner, PrefillRunner
from omnibus_services.runtime.jobs import Batched, Call, Listener

# A decode step returns one of these finish flags with each frame.
MORE_FRAMES, LAST_FRAME, NO_FRAME = 0, 1, 2


class FrameModel(Protocol):
    """`read` is the prefill and `step` is the decode step.

    Both are captured as CUDA graphs, so neither may copy to or from the host.
    """

    cache: KVCache
    prefill_padding: list[Tensor]  # It has one position of each input of `read`.
    decode_padding: list[Tensor]  # It has one row of each input of `step`.

    def begin(self, slot: int) -> None:
        """Reset any state that the slot's last sequence left outside the KV cache."""
        return

    def read(self, attention: CachedAttention, *inputs: Any) -> Tensor:
        """Prefill one chunk of a prompt, [1, positions, ...], into the KV cache."""

    def step(self, attention: CachedAttention, *inputs: Any) -> Tensor:
        """Decode one position of each sequence. Each float32 row is a finish flag followed by the frame.

        An overflow must show as a NaN or an infinity in its row.
        """


@dataclass(frozen=True)
class Utterance:
    """An utterance is one segment. `prompt` omits its last position, which `feed` gives the first step."""

    prompt: Sequence[Tensor]  # These are the inputs of `read`, by position.
    keys: Sequence[Hashable]  # Two prompts share a cached prefix as far as their keys are equal.
    # This builds the inputs of the next `step` from the outputs of the earlier ones.
    feed: Callable[[list[CodecFrame]], Sequence[NDArray[Any]]]
    limit: int  # Generation stops at this many frames, which is more than the text can need.
    codec_state: CodecState = field(default_factory=CodecState)
    # This returns the codec frames that the latest step has completed.
    frames_of: Callable[[list[CodecFrame]], Sequence[CodecFrame]] = lambda rows: rows[-1:]


@dataclass(frozen=True)
class SpeechOutput:
    frames: list[CodecFrame]
    truncated: bool  # A limit ended it, rather than the model.
    codec_state: CodecState  # This is empty unless `keep_state` was set.


@dataclass
class _SpeechSequence:
    utterance: Utterance
    slot: CacheSlot
    stream: DecoderStream
    capacity: int  # The KV cache has room for this many decode steps.
    step_outputs: list[CodecFrame] = field(default_factory=list)
    frames: list[CodecFrame] = field(default_factory=list)
    stopped: bool = False  # The model itself has ended the speech, rather than a limit.

    @property
    def finished(self) -> bool:
        return (
            self.stopped
            or len(self.frames) >= self.utterance.limit
            or len(self.step_outputs) >= self.capacity
        )


class SpeechEngine:
    def __init__(self, model: FrameModel, decoder: Decoder, placement: Placement) -> None:
        self.num_slots = model.cache.num_slots
        self.context = model.cache.context
        self.sample_rate = decoder.sample_rate
        self.frame_rate = decoder.sample_rate / decoder.frame_samples
        self._model = model
        self._prefix_cache = PrefixCache(self.num_slots)
        self._prefill_runner = PrefillRunner(model.read, model.cache, placement, model.prefill_padding)
        self._decode_runner = DecodeRunner(model.step, model.cache, placement, model.decode_padding)
        self._codec_decoder = decoder
        # The codec runs within the step, so that all streams wait for the same call and stay in one batch.
        self._decode = Batched(self._decode_batch, max_batch=self.num_slots, stateless=False)

    def speak(
        self,
        utterance: Utterance,
        listener: Listener,
        first_chunk: int = 1,
        keep_state: bool = False,
        emit_audio: bool = True,
    ) -> Generator[Call | Audio, Any, SpeechOutput]:
        """Use this with `yield from` in a job. Without `emit_audio`, it is still scheduled as a stream."""
        with self._prefix_cache.claim(utterance.keys, self._model.cache.copy) as slot:
            self._model.begin(slot.index)
            stream = self._codec_decoder.open(slot.index, utterance.codec_state, listener, first_chunk)
            sequence = _SpeechSequence(utterance, slot, stream, self.context - len(utterance.keys))
            while len(slot.cached_keys) < len(utterance.keys):
                yield Call(self._prefill_chunk, sequence)
            while not sequence.finished:
                if not (yield Call(self._decode, sequence)):
                    raise self._model.cache.clear_overflow(slot)
                if (audio := (yield from stream.take())) is not None:
                    if emit_audio:
                        yield Audio(samples=audio, sample_rate=self.sample_rate)
                    else:
                        listener.add_audio(len(audio) / self.sample_rate)
            return SpeechOutput(
                sequence.frames,
                not sequence.stopped,
                stream.state() if keep_state else CodecState(),
            )

    def _prefill_chunk(self, sequence: _SpeechSequence) -> None:
        start = len(sequence.slot.cached_keys)
        span = slice(start, start + self._prefill_runner.chunk_size)
        self._prefill_runner(
            sequence.slot.index, start, *(tensor[span] for tensor in sequence.utterance.prompt)
        )
        sequence.slot.cached_keys += sequence.utterance.keys[span]

    def _decode_batch(self, sequences: list[_SpeechSequence]) -> list[bool]:
        """Run one decode step and the codec. Returns whether each sequence's output is finite."""
        inputs = zip(*(sequence.utterance.feed(sequence.step_outputs) for sequence in sequences), strict=True)
        outputs = self._decode_runner(
            [sequence.slot.index for sequence in sequences],
            [len(sequence.slot.cached_keys) + len(sequence.step_outputs) for sequence in sequences],
            *(torch.from_numpy(np.stack(rows)) for rows in inputs),
        )
        rows = outputs.cpu().numpy()  # This is the step's only copy to the host.
        are_finite: list[bool] = np.isfinite(rows).all(1).tolist()
        for sequence, row in compress(zip(sequences, rows, strict=True), are_finite):
            sequence.stopped = bool(row[0] != MORE_FRAMES)
            if row[0] != NO_FRAME:
                sequence.step_outputs.append(row[1:].copy())
                frames = sequence.utterance.frames_of(sequence.step_outputs)
                remaining = sequence.utterance.limit - len(sequence.frames)
                sequence.frames += frames[:remaining]
                sequence.stream.add(frames[:remaining])
                sequence.stopped &= len(frames) <= remaining
            if sequence.finished:
                sequence.stream.end()
        self._codec_decoder.decode_due([sequence.stream for sequence in sequences])
        return are_finite
