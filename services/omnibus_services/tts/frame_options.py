"""Defines the options of every family that speaks frame by frame."""

from pathlib import Path

from pydantic import BaseModel, Field


class FrameOptions(BaseModel):
    max_batch: int | None = Field(default=None, ge=1)  # This many requests can share a step.
    # This bounds one segment's prompt and generated frames together.
    max_context: int = Field(default=2048, ge=256)
    cache_megabytes: float | None = Field(default=None, gt=0)


class ProfileOptions(FrameOptions):
    """These are the options of a family that also takes precomputed voices."""

    custom_voice_dir: Path | None = None
