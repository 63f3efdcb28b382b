"""What the `audio-decoder` and `image-decoder` stages are asked."""

import re
from typing import Annotated, Any

from pydantic import BeforeValidator, Field, NonNegativeInt, field_validator

from omnibus.protocol.requests.base import Request, SampleRate, SampleType, Seed, Speed, voice_name

MAX_CODES = 90_000  # of speech, which is an hour at 25 a second
MAX_SIDE = 2048


class AudioDecoderRequest(Request):
    """A request to the `audio-decoder` stage."""

    codes: list[NonNegativeInt] = Field(
        default=[], max_length=MAX_CODES, description="The speech's units. With `more`, the first of them."
    )
    voice: Annotated[str | None, BeforeValidator(voice_name)] = Field(
        default=None, description="One of the model's voices, or an upload. Absent: its first."
    )
    ref_audio: bytes | None = Field(
        default=None, strict=True, description="A recording to clone, as a file's bytes."
    )
    speed: Speed = 1.0
    sample_rate: SampleRate = None
    dtype: SampleType = "float32"


class ImageDecodingFields(Request):
    """How a picture is made of its codes."""

    size: str | None = Field(
        default=None, description="WIDTHxHEIGHT in pixels. Absent or `auto`: the model's."
    )
    num_inference_steps: int | None = Field(
        default=None, ge=1, le=200, description="Absent: the model's own."
    )
    guidance_scale: float | None = Field(default=None, ge=0, le=20, description="Absent: the model's own.")

    @field_validator("size")
    @classmethod
    def _two_sides(cls, size: Any) -> str | None:
        if size.lower() == "auto":
            return None
        sides = re.fullmatch(r"([1-9][0-9]{0,3})x([1-9][0-9]{0,3})", size.lower())
        if not sides or max(map(int, sides.groups())) > MAX_SIDE:
            raise ValueError(
                f"Give WIDTHxHEIGHT, such as 768x768, with sides of at most {MAX_SIDE}; or auto."
            )
        return sides[0]

    @property
    def sides(self) -> tuple[int, int] | None:
        width, _, height = (self.size or "").partition("x")
        return (int(width), int(height)) if height else None


class ImageDecoderRequest(ImageDecodingFields):
    """A request to the `image-decoder` stage."""

    codes: list[NonNegativeInt] = Field(description="The picture's codes, row by row.")
    ratio: str = Field(default="1:1", description="WIDTH:HEIGHT, as the thinker wrote it.")
    seed: Seed = None
