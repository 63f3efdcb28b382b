"""What callers ask for: one schema for each stage."""

import re
from typing import Annotated, Any, Literal

from pydantic import (
    AfterValidator,
    AliasChoices,
    BaseModel,
    BeforeValidator,
    Field,
    field_validator,
    model_validator,
)

from omnibus import request_ids

MAX_INPUT_CHARACTERS = 100_000
MAX_PROMPT_CHARACTERS = 32_000
MAX_OPENING_PIECES, MAX_OPENING_CHARACTERS = 8, 1024


def _unwrapped(value: Any) -> Any:
    return value[0] if isinstance(value, list) and len(value) == 1 and isinstance(value[0], list) else value


# An embedding is often saved with a batch of one around it.
ONE_EMBEDDING = BeforeValidator(_unwrapped)


def voice_name(voice: Any) -> Any:
    """None is the model's first."""
    name = voice.get("id", voice) if isinstance(voice, dict) else voice
    return None if isinstance(name, str) and name.lower() in ("", "default") else name


def _not_blank(text: str) -> str:
    if not text.strip():
        raise ValueError("Describe what to make.")
    return text


Prompt = Annotated[str, Field(max_length=MAX_PROMPT_CHARACTERS), AfterValidator(_not_blank)]
NegativePrompt = Annotated[
    str | None, Field(max_length=MAX_PROMPT_CHARACTERS, description="What to steer away from.")
]
Seed = Annotated[int | None, Field(ge=-(2**63), lt=2**63, description="The same seed gives the same result.")]
Speed = Annotated[float, Field(ge=0.25, le=4.0, description="Tempo; the pitch is kept.")]
SampleRate = Annotated[int | None, Field(ge=8_000, le=192_000, description="In Hz. Absent: the model's own.")]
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
    """The reserved keys, which any request over NATS may hold beside its stage's fields."""

    window: int | None = Field(default=None, ge=1, description="Most numbered frames sent ahead of credit.")
    parts: bool = Field(default=False, description="The request follows `ready`, packed, in `part` messages.")
    more: bool = Field(default=False, description="More input follows `ready`, in `input` messages.")
    request_id: str | None = Field(
        default=None, pattern=request_ids.PATTERN, description="Names the request in every stage's log."
    )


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
    speed: Speed = 1.0
    seed: Seed = None
    sample_rate: SampleRate = None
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
    x_vector_only_mode: bool = Field(
        default=False, description="Clone from the sound of a sample, not its words."
    )
    non_streaming_mode: bool | None = Field(
        default=None,
        description="Whether the model reads all of a segment before it speaks. Not the transport.",
    )
    max_new_tokens: int | None = Field(
        default=None,
        ge=1,
        le=4096,
        description="The most frames to make, in place of the limit that the text gives.",
    )
    initial_codec_chunk_frames: int | None = Field(
        default=None, ge=0, le=4096, description="Frames in the first chunk of audio. Absent or 0: one."
    )
    extra_params: dict[str, bool | float | str | None] = Field(
        default={}, max_length=64, description="The model's own settings, such as `temperature`."
    )
    word_timestamps: bool = Field(default=False, description="No model times words, so true is an error.")

    @field_validator("voice", mode="before")
    @classmethod
    def _voice_name(cls, voice: Any) -> Any:
        return voice_name(voice)


class SpeechRequest(SpeechFields):
    """A request to the `tts` stage."""

    dtype: SampleType = "float32"
    ref_audio: bytes | None = Field(
        default=None, strict=True, description="A recording to clone, as a file's bytes."
    )
    opening: list[Annotated[str, Field(max_length=MAX_OPENING_CHARACTERS)]] = Field(
        default=[],
        max_length=MAX_OPENING_PIECES,
        description="The `input` of the first requests like this one. The voice that they invented goes on.",
    )


class SoundFields(Request):
    """What a request for a sound holds over HTTP and NATS alike."""

    input: Prompt = Field(description="What the sound is to be.")
    negative_prompt: NegativePrompt = None
    audio_length: float | None = Field(
        default=None, gt=0, allow_inf_nan=False, description="In seconds. Absent: all that the model can."
    )
    audio_start: float = Field(
        default=0.0, ge=0, allow_inf_nan=False, description="Seconds of the piece to leave out at its start."
    )
    guidance_scale: float | None = Field(
        default=None, ge=0, le=1000, description="How closely to follow `input`. Absent: the model's own."
    )
    num_inference_steps: int | None = Field(
        default=None, ge=1, le=1000, description="Absent: the model's own."
    )
    seed: Seed = None
    speed: Speed = 1.0
    sample_rate: SampleRate = None


class SoundRequest(SoundFields):
    """A request to the `audio-diffusion` stage."""

    dtype: SampleType = "float32"


class Lora(Request):
    """One of the LoRAs that the worker was started with."""

    name: str | None = None
    path: str | None = Field(
        default=None,
        validation_alias=AliasChoices("path", "local_path"),
        description="In place of `name`: the source that the worker lists it with.",
    )
    scale: float = Field(default=1.0, ge=-10, le=10)


class ImageRequest(Request):
    """A request to the `vision` stage."""

    prompt: Prompt = Field(description="What the picture is to show.")
    negative_prompt: NegativePrompt = None
    n: int = Field(default=1, ge=1, le=10, description="How many pictures.")
    size: str = Field(default="auto", description="WIDTHxHEIGHT in pixels, or `auto` for the model's own.")
    num_inference_steps: int | None = Field(
        default=None, ge=1, le=200, description="Absent: the model's own."
    )
    guidance_scale: float | None = Field(
        default=None, ge=0, le=20, description="How closely to follow `prompt`. Absent: the model's own."
    )
    true_cfg_scale: float | None = Field(
        default=None,
        ge=0,
        le=20,
        description="Above 1, a model with distilled guidance heeds `negative_prompt`.",
    )
    flow_shift: float | None = Field(
        default=None, gt=0, le=100, description="Shifts a flow model's steps towards the noisy end."
    )
    seed: Seed = None
    lora: Lora | None = None
    generator_device: Literal["cpu"] = Field(default="cpu", description="Noise is always drawn on the CPU.")
    layers: int | None = Field(default=None, description="No model makes layers, so any number is an error.")
    extra_params: dict[str, Any] = Field(default={}, description="No model takes any, so any is an error.")

    @field_validator("size")
    @classmethod
    def _auto_or_sides(cls, size: str) -> str:
        if not re.fullmatch(r"auto|[1-9][0-9]{0,8}x[1-9][0-9]{0,8}", size.lower()):
            raise ValueError("Give WIDTHxHEIGHT in pixels, such as 512x512, or auto.")
        return size.lower()

    @property
    def sides(self) -> tuple[int, int] | None:
        """The width and the height, unless the model is to choose."""
        width, _, height = self.size.partition("x")
        return (int(width), int(height)) if height else None
