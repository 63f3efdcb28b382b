"""Limits the audio of a reply that is collected before it is sent."""

from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass

from litestar.enums import ScopeType
from litestar.types import ASGIApp, Receive, Scope, Send

from omnibus import Audio, Frame, OmnibusError
from omnibus.protocol.kinds import CHAT, Kind

# This is six hours at 24 kHz, and holds the longest text at any model's own rate.
MAX_AUDIO_BYTES = 1024 * 1024 * 1024
# A chat's audio is part of a JSON document, which is built in memory.
MAX_CHAT_AUDIO_BYTES = 64 * 1024 * 1024


@dataclass
class _Total:
    size: int = 0


_request_total: ContextVar[_Total | None] = ContextVar("request_total", default=None)


def share_audio_limit(app: ASGIApp) -> ASGIApp:
    """Count together all the calls of one HTTP request, such as a batch's. A socket's calls count alone."""

    async def middleware(scope: Scope, receive: Receive, send: Send) -> None:
        _request_total.set(_Total() if scope["type"] == ScopeType.HTTP else None)
        await app(scope, receive, send)

    return middleware


@contextmanager
def limit_audio(frames: AsyncIterator[Frame], kind: Kind) -> Iterator[AsyncIterator[Frame]]:
    """Pass the frames on, up to the limit. A call that fails has kept nothing, so it no longer counts."""
    limit = MAX_CHAT_AUDIO_BYTES if kind is CHAT else MAX_AUDIO_BYTES
    total, own = _request_total.get() or _Total(), _Total()

    async def counted() -> AsyncIterator[Frame]:
        async for frame in frames:
            if isinstance(frame, Audio):
                own.size += frame.samples.nbytes
                total.size += frame.samples.nbytes
                if total.size > limit:
                    message = (
                        f"A whole reply holds at most {limit >> 20:,} MiB of audio, before compression. "
                        "Stream it: set `stream`, or a socket's `stream_audio`. Split a batch."
                    )
                    raise OmnibusError("too_large", message, "stream")
            yield frame

    try:
        yield counted()
    except OmnibusError:
        total.size -= own.size
        raise
