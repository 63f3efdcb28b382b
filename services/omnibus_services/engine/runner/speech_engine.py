"""Runs a speech model on the engine, and hands its frames to the codec."""

from collections.abc import Callable, Generator, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from numpy.typing import ArrayLike
from torch import Tensor

from omnibus.protocol.frames import Audio
from omnibus_services.engine.codec.decoder import CodecFrame, CodecState, Decoder, DecoderStream
from omnibus_services.engine.kvcache.sizing import CacheSize
from omnibus_services.engine.loading.device import Placement
from omnibus_services.engine.runner.engine import Engine
from omnibus_services.engine.runner.model import MORE_FRAMES, NO_FRAME, AutoregressiveModel
from omnibus_services.engine.runner.sequence import SequenceInputs, SequenceState
from omnibus_services.runtime.jobs import AGAIN, Batched, Call, Listener, Until

FrameModel = AutoregressiveModel  # Its steps output codec frames.

_STEPS_WITHOUT_FRAMES = 64  # The KV cache reserves these too, for a delay pattern and for dropped silence.


@dataclass(frozen=True)
class Utterance:
    """An utterance is one segment. `prompt` omits its last position, which is the first step's input."""

    prompt: Mapping[str, Tensor]  # These are the inputs of `read`, by name and then by position.
    keys: Sequence[Hashable]  # Two prompts share a cached prefix as far as their keys are equal.
    # These are the inputs of `step`, each as a list by step whose last value holds for all later steps.
    steps: Mapping[str, Sequence[Any]]
    limit: int  # Generation stops at this many frames, which is more than the text can need.
    history: ArrayLike = 0  # The first step gets this in place of earlier outputs.
    codec_state: CodecState = field(default_factory=CodecState)
    # This returns the codec frames that the latest step has completed.
    frames_of: Callable[[list[CodecFrame]], Sequence[CodecFrame]] = lambda rows: rows[-1:]
    seed: int | None = None
    steps_per_frame: int = 1
    twin: "Utterance | None" = None  # Only its prompt, steps and history count. See `SequenceInputs`.

    def as_inputs(self) -> SequenceInputs:
        return SequenceInputs(
            self.keys,
            lambda span: {name: tensor[span] for name, tensor in self.prompt.items()},
            self.steps,
            self.history,
            # Speech is never preempted, so it reserves all that it can need.
            self.limit * self.steps_per_frame + _STEPS_WITHOUT_FRAMES,
            self.seed,
            twin=self.twin.as_inputs() if self.twin else None,
        )


@dataclass(frozen=True)
class SpeechOutput:
    frames: list[CodecFrame]
    truncated: bool  # A limit ended it, rather than the model.


@dataclass(eq=False)
class _Speech:
    utterance: Utterance
    sequence: SequenceState
    stream: DecoderStream
    listener: Listener
    step_outputs: list[CodecFrame] = field(default_factory=list)
    frames: list[CodecFrame] = field(default_factory=list)
    finished: bool = False
    truncated: bool = True


class SpeechEngine:
    def __init__(self, model: FrameModel, decoder: Decoder, placement: Placement, size: CacheSize) -> None:
        self.sample_rate = decoder.sample_rate
        self.frame_rate = decoder.sample_rate / decoder.frame_samples
        self.min_first_chunk = decoder.min_first_chunk
        self._engine = Engine(model, placement, size)
        self.num_slots, self.context = self._engine.num_slots, size.context
        self._decoder = decoder
        # A streaming codec runs within the step, so that all streams wait for one call and stay in one batch.
        self._decode = Batched(self._decode_batch, max_batch=self.num_slots, stateless=True)

    def speak(
        self,
        utterance: Utterance,
        listener: Listener,
        first_chunk: int = 1,
        emit_audio: bool = True,
    ) -> Generator[Call | Until | Audio, Any, SpeechOutput]:
        """Use this with `yield from` in a job. Without `emit_audio`, it is still scheduled as a stream."""
        inputs = utterance.as_inputs()
        with self._engine.claim_slot() as slot, self._engine.open_sequence(slot, inputs) as sequence:
            yield from self._engine.prefill(sequence)
            codec_state = replace(utterance.codec_state, seed=utterance.seed)
            stream = self._decoder.open(slot, codec_state, listener, first_chunk)
            speech = _Speech(utterance, sequence, stream, listener)
            while stream.ready or not speech.finished:
                if not speech.finished:
                    yield Call(self._decode, speech)
                if sequence.overflowed:
                    raise self._engine.overflow_error()
                if (audio := (yield from stream.take())) is None:
                    continue
                if emit_audio:
                    yield Audio(samples=audio, sample_rate=self.sample_rate)
                else:
                    listener.add_audio(len(audio) / self.sample_rate)
            return SpeechOutput(speech.frames, speech.truncated)

    def _decode_batch(self, batch: list[_Speech]) -> list[object]:
        # A step that ran ahead would keep the device from a new stream's first chunk.
        run_ahead = all(speech.listener.underrun_at is not None for speech in batch)
        self._engine.step([speech.sequence for speech in batch], run_ahead)
        for speech in batch:
            while speech.sequence.unread and not speech.finished:
                self._add_output(speech, *speech.sequence.unread.popleft())
        self._decoder.decode_due([speech.stream for speech in batch])
        return [None if s.stream.ready or s.finished or s.sequence.overflowed else AGAIN for s in batch]

    def _add_output(self, speech: _Speech, finish_flag: int, output: CodecFrame) -> None:
        utterance, remaining = speech.utterance, speech.utterance.limit - len(speech.frames)
        num_frames = 0
        if finish_flag != NO_FRAME:
            speech.step_outputs.append(output)
            num_frames = len(frames := utterance.frames_of(speech.step_outputs))
            speech.frames += (kept := frames[:remaining])
            speech.stream.add(kept)
        position = len(utterance.keys) + len(speech.step_outputs)
        has_room = position < speech.sequence.capacity or self._grow(speech.sequence, position + 1)
        if finish_flag != MORE_FRAMES or num_frames >= remaining or not has_room:
            speech.finished, speech.truncated = True, finish_flag == MORE_FRAMES or num_frames > remaining
            speech.stream.end()

    def _grow(self, sequence: SequenceState, tokens: int) -> bool:
        return tokens <= self.context and self._engine.reserve(sequence, tokens)
