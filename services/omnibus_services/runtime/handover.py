"""Moves a request that has not started to another replica, which claims it on its control subject."""

from nats.aio.msg import Msg
from pydantic import BaseModel, Field, NonNegativeFloat

from omnibus.errors import OmnibusError, validate_fields
from omnibus.protocol import wire
from omnibus.protocol.request_ids import PATTERN, new_request_id
from omnibus.protocol.subjects import is_inbox, is_job_subject

CLAIM = wire.pack({"type": "claim"})


class IncomingRequest(BaseModel):
    """Holds a request as it reaches a worker, from its caller or from another replica."""

    request: bytes
    inbox: str
    control: str  # The control subject moves with the request, so the caller notices nothing.
    # An id in the request itself takes precedence.
    request_id: str = Field(default_factory=new_request_id, pattern=PATTERN)
    waited: NonNegativeFloat | None = None  # This is in seconds, and is set if it has left a queue.
    # These name the replicas that have refused it: those that were full, and those that cannot serve it.
    full: list[str] = []
    unable: list[str] = []

    def pack(self, waited: float | None) -> bytes:
        """Return the reply to a claim."""
        return wire.pack(wire.as_map(self) | {"waited": waited})


def read_handover(namespace: str, reply: Msg) -> IncomingRequest | None:
    """Read the reply to a claim. An empty one is the other worker's refusal, or the broker's 503."""
    try:
        incoming = validate_fields(IncomingRequest, wire.unpack(reply.data))
    except OmnibusError:
        return None
    return incoming if is_inbox(incoming.inbox) and is_job_subject(namespace, incoming.control) else None
