"""Defines message serialization, and the size and time limits that both ends of the wire observe."""

import asyncio
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, suppress
from typing import Any

import msgpack
from pydantic import BaseModel

from omnibus.errors import OmnibusError
from omnibus.protocol.frames import Part
from omnibus.protocol.packed_limits import check_limits

MAX_MESSAGE_BYTES = 512 * 1024
MAX_REQUEST_BYTES = 32 * 1024 * 1024
# A worker acknowledges a request of over this size at once, so that its caller can pace what it sends.
LARGE_REQUEST_BYTES = 32 * 1024
# A worker gives credit for streamed input each time that it has consumed this much.
INPUT_CREDIT_BYTES = 64 * 1024
# This is reserved for the keys around a part's data or a frame's samples, and for a broker's headers.
FRAMING_BYTES = 1024
# A caller that receives nothing for this long considers its worker lost.
SILENCE_SECONDS = 3.0
# A worker gives up on a caller that neither reads nor sends for this long.
STALL_SECONDS = 60.0
# After SIGTERM, the requests already accepted have this long to finish.
DRAIN_SECONDS = 30
# A message of this size, such as a credit or a token, is cheap to unpack whatever it holds.
_HARMLESS_BYTES = 1024


def as_map(message: BaseModel) -> dict[str, Any]:
    return message.model_dump(exclude_none=True)


def pack(fields: dict[str, Any]) -> bytes:
    try:
        packed: bytes = msgpack.packb(fields)
    except UnicodeEncodeError:
        raise OmnibusError("invalid_request", "A text holds half of a surrogate pair.") from None
    except (OverflowError, ValueError):
        raise OmnibusError(
            "invalid_request", "An integer is over 64 bits, or a value is nested too deep."
        ) from None
    return packed


def unpack(packed: bytes | bytearray) -> dict[str, Any]:
    """Unpack what a caller has sent, within the limits of a request."""
    if len(packed) > _HARMLESS_BYTES:
        with suppress(IndexError):  # The message is cut short, which unpacking reports.
            check_limits(packed)
    return unpack_reply(packed)


def unpack_reply(packed: bytes | bytearray) -> dict[str, Any]:
    """Unpack without limits, since a worker's reply, such as the list of voices, may exceed them."""
    try:
        # No field takes an extension, and the library's own classes for them are slow to build.
        fields = msgpack.unpackb(packed, timestamp=1, ext_hook=lambda _code, _data: NotImplemented)
    except ValueError:
        fields = None
    if not isinstance(fields, dict):
        raise OmnibusError("invalid_request", "A message must be one msgpack map with string keys.")
    return fields


def message_limit(max_payload: int) -> int:
    """Return the size of the largest message that is sent unsplit, given the broker's `max_payload`."""
    return min(MAX_MESSAGE_BYTES, max_payload - FRAMING_BYTES)


def split(packed: bytes, limit: int) -> Iterator[Part]:
    size = limit - FRAMING_BYTES
    for seq, start in enumerate(range(0, len(packed), size)):
        yield Part(seq=seq, data=packed[start : start + size], last=start + size >= len(packed))


def too_large() -> OmnibusError:
    return OmnibusError("too_large", f"A request holds at most {MAX_REQUEST_BYTES // 2**20} MiB.")


@asynccontextmanager
async def stall_timeout(problem: str) -> AsyncIterator[None]:
    """Bound a wait for the caller, because a frozen caller stays subscribed for ever."""
    try:
        async with asyncio.timeout(STALL_SECONDS):
            yield
    except TimeoutError:
        raise OmnibusError("caller_stalled", f"The caller {problem} for {STALL_SECONDS:g} s.") from None
