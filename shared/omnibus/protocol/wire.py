"""Messages as bytes, and the sizes and times that both ends of the wire keep to."""

import asyncio
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager
from typing import Any

import msgpack
from pydantic import BaseModel

from omnibus.errors import OmnibusError
from omnibus.protocol.frames import Part

MAX_MESSAGE_BYTES = 512 * 1024
MAX_REQUEST_BYTES = 32 * 1024 * 1024
# Room for the keys around a part's data or a frame's samples, and for headers that a broker adds.
FRAMING_BYTES = 1024
# A caller that hears nothing for this long takes its worker for lost.
SILENCE_SECONDS = 3.0
# A caller that neither reads nor sends for this long is given up on.
STALL_SECONDS = 60.0
# After SIGTERM, the requests already accepted have this long to finish.
DRAIN_SECONDS = 30


def as_map(message: BaseModel) -> dict[str, Any]:
    return message.model_dump(exclude_none=True)


def pack(fields: dict[str, Any]) -> bytes:
    try:
        packed: bytes = msgpack.packb(fields)
    except UnicodeEncodeError:
        raise OmnibusError("invalid_request", "A text holds half of a surrogate pair.") from None
    return packed


def unpack(packed: bytes | bytearray) -> dict[str, Any]:
    try:
        fields = msgpack.unpackb(packed)
    except ValueError:
        fields = None
    if not isinstance(fields, dict):
        raise OmnibusError("invalid_request", "A message must be one msgpack map with string keys.")
    return fields


def message_limit(max_payload: int) -> int:
    """The largest message to send whole through a broker that takes `max_payload` bytes."""
    return min(MAX_MESSAGE_BYTES, max_payload - FRAMING_BYTES)


def split(packed: bytes, limit: int) -> Iterator[Part]:
    size = limit - FRAMING_BYTES
    for seq, start in enumerate(range(0, len(packed), size)):
        yield Part(seq=seq, data=packed[start : start + size], last=start + size >= len(packed))


def too_large() -> OmnibusError:
    return OmnibusError("too_large", f"A request holds at most {MAX_REQUEST_BYTES // 2**20} MiB.")


@asynccontextmanager
async def stall_timeout(complaint: str) -> AsyncIterator[None]:
    """A frozen caller never vanishes, so every wait for one is bounded."""
    try:
        async with asyncio.timeout(STALL_SECONDS):
            yield
    except TimeoutError:
        raise OmnibusError("caller_stalled", f"The caller {complaint} for {STALL_SECONDS:g} s.") from None
