"""The options of every thinker that runs on the engine."""

from pydantic import BaseModel, Field


class ThinkerOptions(BaseModel):
    max_context: int | None = Field(default=None, ge=16)  # in tokens
    max_batch: int | None = Field(default=None, ge=1)  # the cache's slots
    cache_megabytes: float | None = Field(default=None, gt=0)
    # For a request that names none, in place of the checkpoint's.
    max_tokens: int | None = Field(default=None, ge=1)
    temperature: float | None = Field(default=None, ge=0, le=2)
    top_p: float | None = Field(default=None, gt=0, le=1)
