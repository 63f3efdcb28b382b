"""Finds a Stable Audio checkpoint on disk, or downloads it."""

from pydantic import BaseModel, Field

from omnibus_services.checkpoints import pipeline_folder
from omnibus_services.spec import ModelSpec

REPOSITORY = "stabilityai/stable-audio-open-1.0"


class Options(BaseModel):
    max_batch: int = Field(default=8, ge=1)  # This many requests can share a denoising step.
    variant: str | None = None


def fetch(spec: ModelSpec) -> str:
    source = REPOSITORY if spec.source == "stable-audio" else spec.source
    pipeline_folder(source, Options(**spec.options).variant)
    return source
