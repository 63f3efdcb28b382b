"""What callers ask for: one schema for each stage."""

from typing import Annotated, Any, Literal

from pydantic import AliasChoices, BaseModel, BeforeValidator, Field, field_validator, model_validator

MAX_INPUT_CHARACTERS = 100_000


def _unwrapped(value: Any) -> Any:
    return value[0] if isinstance(value, list) and len(value) == 1 and isinstance(value[0], list) else value


# An embedding is often saved with a batch of one around it.
ONE_EMBEDDING = BeforeValidator(_unwrapped)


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
    language: str | None = Field(
        default=None,
        max_length=64,
        description="A name in English, or a code. Absent or `Auto`: the voice's.",
    )
    normalize: bool = Field(
        default=True, description="False speaks Markdown and numbers as they are written."
    )
    task_type: Literal["CustomVoice", "VoiceDesign", "Base"] | None = None
    ref_text: str | None = Field(default=None, max_length=4096, description="What `ref_audio` says.")
    speaker_embedding: Annotated[list[float] | None, ONE_EMBEDDING] = Field(
        default=None, max_length=8192, description="A voice, for a model that takes an embedding."
    )
    word_timestamps: bool = Field(default=False, description="No model times words, so true is an error.")

    @field_validator("voice", mode="before")
    @classmethod
    def _voice_name(cls, voice: Any) -> Any:
        name = voice.get("id", voice) if isinstance(voice, dict) else voice
        return None if isinstance(name, str) and name.lower() in ("", "default") else name


class SpeechRequest(SpeechFields):
    """A request to the `tts` stage."""

    dtype: Literal["float32", "int16"] = Field(default="float32", description="The type of the samples.")
    ref_audio: bytes | None = Field(
        default=None, strict=True, description="A recording to clone, as a file's bytes."
    )
