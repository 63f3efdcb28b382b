"""Finds a Whisper checkpoint on disk, or downloads it."""

from pathlib import Path

from pydantic import BaseModel, Field

from omnibus_services.checkpoints import checkpoint_folder
from omnibus_services.spec import ModelSpec

REPOSITORY = "openai/whisper-base"


class Options(BaseModel):
    max_batch: int = Field(default=8, ge=1)  # This many recordings run at once.


def fetch(spec: ModelSpec) -> Path:
    return checkpoint_folder(REPOSITORY if spec.source == "whisper" else spec.source)
