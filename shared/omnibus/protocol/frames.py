"""Defines the frames that a worker sends to its caller, and the control messages that the caller sends
back.
"""

from typing import Any, Literal

from pydantic import BaseModel, Field, NonNegativeInt

from omnibus.protocol.tensors import Tensor


class Heartbeat(BaseModel):
    """The job is alive, and has nothing to send."""

    type: Literal["wait"] = "wait"
    parts: NonNegativeInt | None = None  # This acknowledges that so many parts of the request have arrived.
    inputs: NonNegativeInt | None = None  # This is credit: the job has consumed so many of its inputs.


class Frame(BaseModel):
    """A numbered reply. The worker's runtime sets `seq` as it sends."""

    type: str
    seq: NonNegativeInt = 0


class Ready(Frame):
    """The worker is ready for the parts or the streamed input that the request announced."""

    type: Literal["ready"] = "ready"


class Audio(Frame):
    """The next chunk of audio, with the shape `[samples]` or `[channels, samples]`."""

    type: Literal["audio"] = "audio"
    samples: Tensor
    sample_rate: int

    @property
    def seconds(self) -> float:
        return int(self.samples.shape[-1]) / self.sample_rate


class Text(Frame):
    """The next piece of text."""

    type: Literal["text"] = "text"
    text: str
    reasoning: str | None = None
    token_ids: list[int] | None = None
    tool_calls: list[dict[str, Any]] | None = None
    segments: list[dict[str, Any]] | None = None
    words: list[dict[str, Any]] | None = None


class Image(Frame):
    """One image, as uint8 with the shape `[height, width, 3]`."""

    type: Literal["image"] = "image"
    index: int
    pixels: Tensor


class Codes(Frame):
    """Codes that a thinker generated for a decoder stage.

    The frames up to one with `last` make one utterance or one image.
    """

    type: Literal["codes"] = "codes"
    stage: Literal["audio-decoder", "image-decoder"]
    codes: list[int]
    fields: dict[str, Any] = {}  # The first frame carries the other fields of the request to that stage.
    last: bool = False


TurnEvent = Literal["start", "speech", "pause", "resume", "end", "silence"]


class Turn(Frame):
    """An event in a stream of audio. `audio_ms` is a position, counted from the start of the job's audio.

    | `event` | `audio_ms` is |
    |---|---|
    | `start` | Where the turn's audio starts, with its padding |
    | `speech` | A position that the turn's speech has reached |
    | `pause` | The end of all that has been said. The turn may be over, so work on it can begin |
    | `resume` | Where the speech goes on after a `pause` |
    | `end` | Where the turn's audio ends, with its silence. No speech follows its last `pause` |
    | `silence` | A position before which no turn will start, so the audio before it can be freed |
    """

    type: Literal["turn"] = "turn"
    event: TurnEvent
    audio_ms: NonNegativeInt


class Progress(Frame):
    """The progress of a job whose number of steps is known."""

    type: Literal["progress"] = "progress"
    step: int
    total: int


class Part(Frame):
    """A piece of one packed message that is too large to send whole, in either direction."""

    type: Literal["part"] = "part"
    data: bytes
    last: bool = False


class Usage(BaseModel):
    input_tokens: int | None = None
    output_tokens: int | None = None
    cached_tokens: int | None = None  # These are included in `input_tokens`.
    audio_seconds: float | None = None


class End(Frame):
    """The job is done, and its output is complete."""

    type: Literal["end"] = "end"
    finish_reason: Literal["stop", "length"] = "stop"
    usage: Usage = Field(default_factory=Usage)
    result: dict[str, Any] | None = None


class Error(Frame):
    """The job has failed, and any output before this is incomplete."""

    type: Literal["error"] = "error"
    code: str
    message: str
    param: str | None = None
    stage: str | None = None


class Cancel(BaseModel):
    """Stop the job."""

    type: Literal["cancel"] = "cancel"


class Credit(BaseModel):
    """The caller has consumed the frames up to and including `seq`."""

    type: Literal["credit"] = "credit"
    seq: NonNegativeInt


class Input(BaseModel):
    """More input, for a request with `more: true`."""

    type: Literal["input"] = "input"
    seq: NonNegativeInt = 0
    text: str | None = None
    codes: list[int] | None = Field(default=None, fail_fast=True)
    audio: bytes | None = Field(default=None, strict=True)
    last: bool = False


def _by_type(*models: type[BaseModel]) -> dict[str, type[BaseModel]]:
    return {model.model_fields["type"].default: model for model in models}


REPLIES = _by_type(Heartbeat, Ready, Audio, Text, Image, Codes, Turn, Progress, Part, End, Error)
CONTROLS = _by_type(Cancel, Credit, Part, Input)
