"""A request as it reaches a worker, from its caller or from the replica that has held it."""

from pydantic import BaseModel, Field, NonNegativeFloat

from omnibus.protocol import wire
from omnibus.protocol.request_ids import PATTERN, new_request_id

CLAIM = wire.pack({"type": "claim"})


class Arrival(BaseModel):
    request: bytes
    inbox: str
    control: str  # it moves with the request, so its caller notices nothing
    request_id: str = Field(default_factory=new_request_id, pattern=PATTERN)  # unless the request has one
    waited: NonNegativeFloat | None = None  # seconds, if it has moved
