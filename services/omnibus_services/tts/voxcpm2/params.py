"""Validates the `extra_params` of a request to VoxCPM2."""

from typing import Literal

from pydantic import BaseModel, Field


class ExtraParams(BaseModel, allow_inf_nan=False):
    cfg_value: float = Field(default=2.0, ge=0, le=10)
    # This chooses how reference audio is cloned.
    mode: Literal["reference", "continuation", "ref_continuation"] | None = None
