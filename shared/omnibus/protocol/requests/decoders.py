"""Defines the request schemas of the `audio-decoder` and `image-decoder` stages."""

from typing import Annotated

from pydantic import BeforeValidator, Field, NonNegativeInt, field_validator

from omnibus.protocol.requests.base import (
    Name,
    Request,
    SampleRate,
    SampleType,
    Seed,
    Speed,
    Volume,
    voice_name,
)
from omnibus.protocol.requests.image_size import check_size, parse_size

MAX_CODES = 90_000  # This is an hour of speech at 25 codes a second.
MAX_SIDE = 2048


class AudioDecoderRequest(Request):
    """A request to the `audio-decoder` stage."""

    codes: list[NonNegativeInt] = Field(
        default=[], max_length=MAX_CODES, description="The speech codes. With `more`, further codes follow."
    )
    voice: Annotated[str | None, BeforeValidator(voice_name)] = Field(
        default=None, description="One of the model's voices, or an upload. The default is the model's first."
    )
    ref_audio: bytes | None = Field(
        default=None, strict=True, description="The bytes of an audio file with the voice to clone."
    )
    speed: Speed = 1.0
    volume_multiplier: Volume = 1.0
    sample_rate: SampleRate = None
    dtype: SampleType = "float32"


class ImageDecodingFields(Request):
    """The settings for decoding an image from its codes."""

    size: Name | None = Field(
        default=None, description="WIDTHxHEIGHT in pixels. By default, or with `auto`, the model chooses."
    )
    num_inference_steps: int | None = Field(
        default=None, ge=1, le=200, description="The default is the model's own."
    )
    guidance_scale: float | None = Field(
        default=None, ge=0, le=20, description="The default is the model's own."
    )

    @field_validator("size")
    @classmethod
    def _check_size(cls, size: str) -> str | None:
        advice = f"Give WIDTHxHEIGHT, such as 768x768, with sides of at most {MAX_SIDE}; or auto."
        size = check_size(size, advice, MAX_SIDE)
        return None if size == "auto" else size

    @property
    def dimensions(self) -> tuple[int, int] | None:
        """Return the width and the height, or None if the model chooses them."""
        return parse_size(self.size)


class ImageDecoderRequest(ImageDecodingFields):
    """A request to the `image-decoder` stage."""

    codes: list[NonNegativeInt] = Field(description="The image's codes, row by row.")
    ratio: Name = Field(default="1:1", description="WIDTH:HEIGHT, as the thinker generated it.")
    seed: Seed = None
