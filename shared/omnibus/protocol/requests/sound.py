"""The request schema of the `audio-diffusion` stage."""

from pydantic import (
    Field,
)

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
    """What a request for a sound holds over HTTP and NATS alike."""

    input: PromptText = Field(description="What the sound is to be.")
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
