"""Reads and checks a client's events. The `wyoming` library limits no size and checks no field."""

import asyncio
from typing import Literal, cast

from pydantic import Field
from wyoming.event import async_read_event

from omnibus import OmnibusError
from omnibus.errors import validate_fields
from omnibus.protocol.requests.base import Name, Request
from omnibus.protocol.requests.speech import MAX_INPUT_CHARACTERS

MAX_PART_BYTES = 1024 * 1024  # This applies to each part of an event: its line, its data and its payload.


class Describe(Request):
    pass


class Ping(Request):
    text: Name | None = None


class Voice(Request):
    name: Name | None = None
    speaker: Name | None = None
    language: Name | None = None


class SynthesizeStart(Request):
    voice: Voice = Voice()
    text_format: Literal["text", "ssml"] = "text"


class SynthesizeChunk(Request):
    text: str = Field(max_length=MAX_INPUT_CHARACTERS)


class Synthesize(SynthesizeStart):
    text: str = Field(max_length=MAX_INPUT_CHARACTERS)


class SynthesizeStop(Request):
    pass


class Transcribe(Request):
    name: Name = ""
    language: Name | None = None
    transcript_names: list[Name] = []
    transcript_terms: list[Name] = []


class AudioStart(Request):
    rate: int = Field(ge=8_000, le=192_000)
    width: Literal[1, 2, 3, 4]
    channels: int = Field(ge=1, le=8)


class AudioChunk(AudioStart):
    payload: bytes = b""


class AudioStop(Request):
    pass


class Unknown(Request):
    """The protocol has a server drop the events that it does not know."""


_SCHEMAS: dict[str, type[Request]] = {
    "describe": Describe,
    "ping": Ping,
    "synthesize": Synthesize,
    "synthesize-start": SynthesizeStart,
    "synthesize-chunk": SynthesizeChunk,
    "synthesize-stop": SynthesizeStop,
    "transcribe": Transcribe,
    "audio-start": AudioStart,
    "audio-chunk": AudioChunk,
    "audio-stop": AudioStop,
}


async def read_event(reader: asyncio.StreamReader) -> Request:
    """Return the next event, or raise `EOFError` if the client has hung up.

    Anything but an event must end the connection. Any web page can post to this port, and if its headers
    were skipped, its body would be read as events.
    """
    try:
        if event := await async_read_event(cast("asyncio.StreamReader", _LimitedReader(reader))):
            return validate_fields(_SCHEMAS.get(event.type, Unknown), event.data | {"payload": event.payload})
    except (AttributeError, KeyError, TypeError, RecursionError):  # The JSON has the wrong shape.
        pass
    raise OmnibusError(
        "invalid_request", "This port speaks Wyoming, not HTTP. An event is a JSON object with a `type`."
    )


def out_of_order(event: Request, expected: str) -> OmnibusError:
    name = next(name for name, schema in _SCHEMAS.items() if type(event) is schema)
    return OmnibusError("invalid_request", f"`{name}` is out of order. Send {expected}.")


class _LimitedReader:
    def __init__(self, reader: asyncio.StreamReader) -> None:
        self._reader = reader

    async def readline(self) -> bytes:
        try:
            return await self._reader.readuntil()
        except asyncio.LimitOverrunError:
            raise _too_large() from None

    async def readexactly(self, size: int) -> bytes:
        if size > MAX_PART_BYTES:
            raise _too_large()
        return await self._reader.readexactly(size)


def _too_large() -> OmnibusError:
    message = (
        f"An event's line, data and payload may each have {MAX_PART_BYTES:,} bytes. Send smaller chunks."
    )
    return OmnibusError("too_large", message)
