"""The schemas of the events that a client sends."""

from typing import Any, Literal

from pydantic import Field

from omnibus.protocol.requests.base import Request


class _Format(Request):
    type: Literal["audio/pcm", "audio/pcmu"] = "audio/pcm"
    rate: int | None = None


class _Output(Request):
    format: _Format | None = None
    voice: str | dict[str, str] | None = None
    speed: float | None = None


class _Audio(Request):
    output: _Output = Field(default_factory=_Output)


class _Settings(Request):
    audio: _Audio = Field(default_factory=_Audio)
    instructions: str | None = None
    output_modalities: list[Literal["audio"]] | None = None

    def given(self) -> dict[str, Any]:
        """Flat, and without what was left out, which keeps its value."""
        return self.audio.output.model_dump(exclude_none=True) | self.model_dump(
            include={"instructions"}, exclude_none=True
        )


class _Content(Request):
    type: Literal["input_text"]
    text: str


class _Message(Request):
    content: list[_Content]


class _Response(_Settings):
    input: list[_Message] = Field(min_length=1)
    metadata: dict[str, Any] | None = None
