"""Defines the options of every thinker that runs on the engine."""

from pydantic import BaseModel, Field


class ThinkerOptions(BaseModel):
    max_context: int | None = Field(default=None, ge=16)  # tokens
    max_batch: int | None = Field(default=None, ge=1)  # This many chats can share a step.
    cache_megabytes: float | None = Field(default=None, gt=0)
    # These defaults replace the checkpoint's, and a request can override them.
    max_tokens: int | None = Field(default=None, ge=1)
    temperature: float | None = Field(default=None, ge=0, le=2)
    top_p: float | None = Field(default=None, gt=0, le=1)
