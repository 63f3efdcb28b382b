"""Defines the request schema of the `turns` stage, whose settings have the names of OpenAI's Realtime API."""

from typing import Literal

from pydantic import Field

from omnibus.protocol.requests.base import Request

MAX_TURN_SECONDS = 120  # A turn ends here even if the speech goes on.


class TurnDetectionFields(Request):
    type: Literal["server_vad", "semantic_vad"] = Field(
        default="server_vad", description="A turn ends after a fixed silence, or when it sounds finished."
    )
    threshold: float = Field(
        default=0.5, ge=0, le=1, description="The probability of speech at which a turn may start."
    )
    prefix_padding_ms: int = Field(
        default=300, ge=0, le=10_000, description="A turn starts this long before its speech."
    )
    silence_duration_ms: int = Field(
        default=500, ge=0, le=10_000, description="With `server_vad`, this much silence ends a turn."
    )
    eagerness: Literal["low", "medium", "high", "auto"] = Field(
        default="auto",
        description="With `semantic_vad`, a turn that sounds unfinished ends after 8, 4 or 2 s of silence.",
    )

    @property
    def longest_silence_ms(self) -> int:
        """Return the silence after which a turn ends, however it sounds."""
        if self.type == "server_vad":
            return self.silence_duration_ms
        return {"low": 8000, "medium": 4000, "auto": 4000, "high": 2000}[self.eagerness]


class TurnsRequest(TurnDetectionFields):
    """A request to the `turns` stage. Its audio follows as input, in mono 16-bit PCM."""

    sample_rate: int = Field(ge=8_000, le=192_000, description="The sample rate of the audio, in Hz.")
