"""What callers ask for: one schema for each stage."""

from typing import Any, Literal

from pydantic import AliasChoices, BaseModel, Field, field_validator, model_validator

MAX_INPUT_CHARACTERS = 100_000

_REFUSED = "No model serves this; asking for it is an error."


class Request(BaseModel):
    """Unknown keys are ignored, and null means the default."""

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, fields: Any) -> Any:
        if isinstance(fields, dict):
            return {key: value for key, value in fields.items() if value is not None}
        return fields


class Envelope(Request):
    """The reserved keys, which any request over NATS may hold beside its stage's fields."""

    window: int | None = Field(default=None, ge=1, description="Most numbered frames sent ahead of credit.")
    parts: bool = Field(default=False, description="The request follows `ready`, packed, in `part` messages.")
    more: bool = Field(default=False, description="More input follows `ready`, in `input` messages.")


class SpeechFields(Request):
    """What a request for speech holds over HTTP and NATS alike."""

    input: str = Field(max_length=MAX_INPUT_CHARACTERS, description="The text to speak.")
    voice: str | None = Field(
        default=None,
        validation_alias=AliasChoices("voice", "speaker"),
        description="One of the model's voices, in any case. Absent or `default`: its first.",
    )
    instructions: str | None = Field(
        default=None, max_length=4096, description="How to speak. Dropped by a model that takes none."
    )
    speed: float = Field(default=1.0, ge=0.25, le=4.0, description="Tempo; the pitch is kept.")
    seed: int | None = Field(
        default=None, ge=-(2**63), lt=2**63, description="The same seed gives the same audio."
    )
    sample_rate: int | None = Field(
        default=None, ge=8_000, le=192_000, description="In Hz. Absent: the model's own."
    )
    # Known so as to be refused: ignoring them would answer in the wrong voice, or with less than was asked.
    ref_audio: str | list[str] | None = Field(default=None, description=_REFUSED)
    references: list[dict[str, str | None]] | None = Field(default=None, description=_REFUSED)
    speaker_embedding: list[float] | list[list[float]] | None = Field(default=None, description=_REFUSED)
    word_timestamps: bool = Field(default=False, description=_REFUSED)

    @field_validator("voice", mode="before")
    @classmethod
    def _voice_name(cls, voice: Any) -> Any:
        name = voice.get("id", voice) if isinstance(voice, dict) else voice
        return None if isinstance(name, str) and name.lower() in ("", "default") else name


class SpeechRequest(SpeechFields):
    """A request to the `tts` stage."""

    dtype: Literal["float32", "int16"] = Field(default="float32", description="The type of the samples.")
    # Over NATS, binary values are bytes.
    ref_audio: bytes | str | list[bytes | str] | None = Field(default=None, description=_REFUSED)  # type: ignore[assignment]
