"""Defines the schemas of the events that a client sends."""

from typing import Annotated, Any, Literal

from pydantic import AfterValidator, Field

from omnibus.protocol.requests.base import Request


def _refuse_word_times(wanted: bool) -> bool:
    if wanted:
        raise ValueError("This socket has no event for them. Use /v1/audio/speech/stream.")
    return wanted


# Unknown keys are ignored, but a client that asks for word times must not silently go without.
_NoWordTimes = Annotated[bool, AfterValidator(_refuse_word_times), Field(exclude=True)]


class AudioOutputFormat(Request):
    type: Literal["audio/pcm", "audio/pcmu"] = "audio/pcm"
    rate: int | None = None


class AudioOutput(Request):
    format: AudioOutputFormat | None = None
    voice: str | dict[str, str] | None = None
    speed: float | None = None
    word_timestamps: _NoWordTimes = False


class AudioConfig(Request):
    output: AudioOutput = Field(default_factory=AudioOutput)


class SessionConfig(Request):
    audio: AudioConfig = Field(default_factory=AudioConfig)
    instructions: str | None = None
    word_timestamps: _NoWordTimes = False
    output_modalities: list[Literal["audio"]] | None = None

    def overrides(self) -> dict[str, Any]:
        """Return the settings that the client gave, flattened. Omitted settings keep their values."""
        return self.audio.output.model_dump(exclude_none=True) | self.model_dump(
            include={"instructions"}, exclude_none=True
        )


class InputText(Request):
    type: Literal["input_text"]
    text: str


class InputMessage(Request):
    content: list[InputText]


class ResponseConfig(SessionConfig):
    input: list[InputMessage] = Field(min_length=1)
    metadata: dict[str, Any] | None = None
