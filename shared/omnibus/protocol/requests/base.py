"""Defines the fields and rules that all requests share."""

import math
from types import NoneType
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, BeforeValidator, Field, GetCoreSchemaHandler, model_validator

from omnibus.protocol import request_ids
from omnibus.protocol.json_values import MAX_DEPTH, walk

MAX_PROMPT_CHARACTERS = 32_000
MAX_ITEMS = 4096  # This applies to every list and map that states no other limit.
_MAX_NAME_CHARACTERS = 1024


def _drop_batch_dimension(value: Any) -> Any:
    return value[0] if isinstance(value, list) and len(value) == 1 and isinstance(value[0], list) else value


# An embedding is often saved with a batch dimension of one.
UNBATCH_EMBEDDING = BeforeValidator(_drop_batch_dimension)


def unwrap_voice_id(voice: Any) -> Any:
    """OpenAI's clients may send a voice as `{"id": name}`."""
    return voice.get("id", voice) if isinstance(voice, dict) else voice


def voice_name(voice: Any) -> Any:
    """Return the name in a `voice` field, or None for the model's default voice."""
    name = unwrap_voice_id(voice)
    if isinstance(name, str) and len(name) > _MAX_NAME_CHARACTERS:
        # No voice has such a name, and Unicode normalization takes quadratic time on a run of accents.
        return name[:_MAX_NAME_CHARACTERS] + "..."
    return None if isinstance(name, str) and name.lower() in ("", "default") else name


def _check_not_blank(text: str) -> str:
    if not text.strip():
        raise ValueError("Describe what to make.")
    return text


def _check_json(value: Any) -> Any:
    for depth, item in walk(value):
        if depth > MAX_DEPTH:
            raise ValueError(f"Lists and objects may be nested {MAX_DEPTH} deep.")
        if isinstance(item, int) and not -(2**63) <= item < 2**64:
            raise ValueError("An integer may have at most 64 bits.")
        if isinstance(item, float) and not math.isfinite(item):
            raise ValueError("A number must be finite.")
        if isinstance(item, str) and not item.isascii():
            item.encode()  # Half of a surrogate pair raises a ValueError.
        if not isinstance(item, (str, int, float, dict, list, tuple, NoneType)):
            raise ValueError("This may hold only what JSON can hold.")
    return value


# A free-form field is passed on as both msgpack and JSON, so it may hold only what both can carry.
FREE_FORM = AfterValidator(_check_json)
Name = Annotated[str, Field(max_length=_MAX_NAME_CHARACTERS)]  # This is a voice, a format or the like.
PromptText = Annotated[str, Field(max_length=MAX_PROMPT_CHARACTERS), AfterValidator(_check_not_blank)]
NegativePrompt = Annotated[
    str | None, Field(max_length=MAX_PROMPT_CHARACTERS, description="What to steer away from.")
]
Seed = Annotated[int | None, Field(ge=-(2**63), lt=2**63, description="The same seed gives the same result.")]
MIN_SPEED, MAX_SPEED = 0.25, 4.0
Speed = Annotated[
    float, Field(ge=MIN_SPEED, le=MAX_SPEED, description="The tempo. The pitch does not change.")
]
Volume = Annotated[
    float, Field(ge=0, le=10, description="A factor on the amplitude. Peaks are limited, so nothing clips.")
]
SampleRate = Annotated[
    int | None,
    Field(ge=8_000, le=192_000, description="The sample rate in Hz. The default is the model's own."),
]
SampleType = Annotated[Literal["float32", "int16"], Field(description="The type of the samples.")]


def _limit_collections(schema: Any) -> None:
    """Give each list and map in a pydantic core schema a limit, and make it stop at its first error."""
    if isinstance(schema, dict) and schema.get("type") in ("list", "dict"):
        schema.setdefault("max_length", MAX_ITEMS)
        schema["fail_fast"] = True
    if isinstance(schema, dict | list):
        for child in schema.values() if isinstance(schema, dict) else schema:
            _limit_collections(child)


class Request(BaseModel):
    """Unknown keys are ignored, and null means the default."""

    @classmethod
    def __get_pydantic_core_schema__(cls, source: Any, handler: GetCoreSchemaHandler) -> Any:
        _limit_collections(handler.resolve_ref_schema(schema := handler(source)))
        return schema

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
    caller: str | None = Field(
        default=None, pattern=request_ids.PATTERN, description="A worker is shared fairly between callers."
    )
    retry: bool = Field(
        default=False,
        description="The request has lost a worker. This one sends `wait` first.",
    )
