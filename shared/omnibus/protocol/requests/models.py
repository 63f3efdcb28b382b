"""Defines the requests of the `models` service."""

from pydantic import Field

from omnibus.protocol.requests.base import Request
from omnibus.protocol.subjects import MAX_NAME_LENGTH


class ModelRequest(Request):
    model: str = Field(min_length=1, max_length=MAX_NAME_LENGTH, description="A model of the stack.")
