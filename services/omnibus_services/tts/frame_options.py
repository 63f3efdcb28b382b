"""The options of every family that speaks frame by frame."""

from pathlib import Path

from pydantic import BaseModel, Field


class FrameOptions(BaseModel):
    max_batch: int | None = Field(default=None, ge=1)  # the cache's slots
    max_context: int = Field(default=2048, ge=256)  # the positions of one segment: its prompt and its frames
    cache_megabytes: float | None = Field(default=None, gt=0)


class ProfileOptions(FrameOptions):
    """For one that takes precomputed voices."""

    custom_voice_dir: Path | None = None
