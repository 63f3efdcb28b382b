"""Defines the request schema of the `audio-diffusion` stage."""

from pydantic import Field

from omnibus.protocol.requests.base import (
    NegativePrompt,
    PromptText,
    Request,
    SampleRate,
    SampleType,
    Seed,
    Speed,
)


class SoundFields(Request):
    """The fields of a sound request that HTTP and NATS share."""

    input: PromptText = Field(description="A description of the sound.")
    negative_prompt: NegativePrompt = None
    audio_length: float | None = Field(
        default=None,
        gt=0,
        allow_inf_nan=False,
        description="The length in seconds. The default is the model's maximum.",
    )
    audio_start: float = Field(
        default=0.0,
        ge=0,
        allow_inf_nan=False,
        description="The seconds to skip at the start of the generated audio.",
    )
    guidance_scale: float | None = Field(
        default=None,
        ge=0,
        le=1000,
        description="How closely to follow `input`. The default is the model's own.",
    )
    num_inference_steps: int | None = Field(
        default=None, ge=1, le=1000, description="The default is the model's own."
    )
    seed: Seed = None
    speed: Speed = 1.0
    sample_rate: SampleRate = None


class SoundRequest(SoundFields):
    """A request to the `audio-diffusion` stage."""

    dtype: SampleType = "float32"
