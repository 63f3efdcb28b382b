"""Defines the fields and rules that all requests share."""

from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, BeforeValidator, Field, model_validator

from omnibus.protocol import request_ids

MAX_PROMPT_CHARACTERS = 32_000


def _drop_batch_dimension(value: Any) -> Any:
    return value[0] if isinstance(value, list) and len(value) == 1 and isinstance(value[0], list) else value


# An embedding is often saved with a batch dimension of one.
UNBATCH_EMBEDDING = BeforeValidator(_drop_batch_dimension)


def voice_name(voice: Any) -> Any:
    """Return the name in a `voice` field, or None for the model's default voice."""
    name = voice.get("id", voice) if isinstance(voice, dict) else voice
    return None if isinstance(name, str) and name.lower() in ("", "default") else name


def _check_not_blank(text: str) -> str:
    if not text.strip():
        raise ValueError("Describe what to make.")
    return text


PromptText = Annotated[str, Field(max_length=MAX_PROMPT_CHARACTERS), AfterValidator(_check_not_blank)]
NegativePrompt = Annotated[
    str | None, Field(max_length=MAX_PROMPT_CHARACTERS, description="What to steer away from.")
]
Seed = Annotated[int | None, Field(ge=-(2**63), lt=2**63, description="The same seed gives the same result.")]
Speed = Annotated[float, Field(ge=0.25, le=4.0, description="The tempo. The pitch does not change.")]
SampleRate = Annotated[
    int | None,
    Field(ge=8_000, le=192_000, description="The sample rate in Hz. The default is the model's own."),
]
SampleType = Annotated[Literal["float32", "int16"], Field(description="The type of the samples.")]


class Request(BaseModel):
    """Unknown keys are ignored, and null means the default."""

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, fields: Any) -> Any:
        if isinstance(fields, dict):
            return {key: value for key, value in fields.items() if value is not None}
        return fields


class Envelope(Request):
    """The reserved keys that any request over NATS may hold beside its stage's fields."""

    window: int | None = Field(
        default=None,
        ge=1,
        description="The most numbered frames that the worker sends before it needs credit.",
    )
    parts: bool = Field(default=False, description="The request follows `ready`, packed, in `part` messages.")
    more: bool = Field(default=False, description="More input follows `ready`, in `input` messages.")
    request_id: str | None = Field(
        default=None, pattern=request_ids.PATTERN, description="Names the request in every stage's log."
    )
