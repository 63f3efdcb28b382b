"""Finds a chat model on disk, or downloads it."""

from pathlib import Path

from pydantic import BaseModel, Field

from omnibus_services.hub import checkpoint_folder
from omnibus_services.spec import ModelSpec

REPOSITORY = "HuggingFaceTB/SmolLM2-135M-Instruct"


class Options(BaseModel):
    max_context: int | None = Field(default=None, ge=16)  # in tokens
    max_batch: int | None = Field(default=None, ge=1)  # the cache's slots
    cache_megabytes: float | None = Field(default=None, gt=0)
    # For a request that names none, in place of the checkpoint's.
    max_tokens: int | None = Field(default=None, ge=1)
    temperature: float | None = Field(default=None, ge=0, le=2)
    top_p: float | None = Field(default=None, gt=0, le=1)


def fetch(spec: ModelSpec) -> Path:
    return checkpoint_folder(REPOSITORY if spec.source == "smollm2" else spec.source)
