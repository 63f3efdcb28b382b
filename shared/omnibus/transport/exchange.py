"""One attempt at a request: a fresh inbox, and the replies that come to it in order."""

import asyncio
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from nats.aio.msg import Msg
from pydantic import BaseModel, ValidationError

from omnibus.errors import OmnibusError
from omnibus.protocol import wire
from omnibus.protocol.frames import REPLIES, Cancel, Credit, End, Error, Frame, Part
from omnibus.transport.broker import Broker, nobody_listens

if TYPE_CHECKING:
    from nats.aio.subscription import Subscription

_TICK_SECONDS = 0.25
# Small frames are credited half a window at a time. One this large may take seconds to play, and is at once.
_LARGE_BYTES = 16 * 1024


class Exchange:
    def __init__(self, broker: Broker, window: int) -> None:
        self._broker = broker
        self._outages = broker.outages
        self._messages: asyncio.Queue[Msg | None] = asyncio.Queue()  # None is a tick
        self._ticking = False
        self._inbox: Subscription | None = None
        self._subjects: tuple[str, ...] = ()
        self._control = ""
        self._next_seq = 0
        self._credit_every = max(window // 2, 1)

    async def open(self, subject: str, request: bytes) -> None:
        # A subscription of its own, so that the broker can tell the worker when it has gone.
        inbox = self._broker.new_inbox()
        self._inbox = await self._broker.subscribe(inbox, self._collect)
        self._subjects = subject, inbox
        await self._broker.publish(subject, request, inbox)

    async def close(self) -> None:
        """Cancel the job, unless it has ended."""
        with suppress(OmnibusError):
            await self.tell(Cancel())
        inbox, self._inbox, self._control = self._inbox, None, ""
        if inbox:
            await self._broker.unsubscribe(inbox)

    async def tell(self, message: BaseModel) -> None:
        if self._control:
            await self._broker.publish(self._control, wire.pack(wire.as_map(message)))

    async def next_frame(self) -> Frame:
        """The next whole frame of a known type. An `error` frame is raised."""
        pieces = bytearray()
        while True:
            frame = await self._next_numbered()
            if isinstance(frame, Part):
                pieces += frame.data
                if not frame.last:
                    continue
                frame = _known_frame(wire.unpack(pieces) | {"seq": frame.seq})
                pieces.clear()
            if isinstance(frame, End | Error):
                self._control = ""
            if isinstance(frame, Error):
                raise OmnibusError(frame.code, frame.message, frame.param, frame.stage)
            if frame is not None:
                return frame

    async def _collect(self, message: Msg) -> None:
        self._control = message.reply or self._control
        self._messages.put_nowait(message)

    async def _next_numbered(self) -> Frame | None:
        while True:
            message = await self._next_message()
            if nobody_listens(message):
                raise OmnibusError("no_worker", "No worker is serving this model.")
            fields, size = wire.unpack(message.data), len(message.data)
            message.data = b""  # nats-py holds on to each subscription's last message
            if "seq" in fields:
                break
        if fields["seq"] != self._next_seq:
            raise OmnibusError("worker_lost", "Part of the worker's output was lost on the way.")
        self._next_seq += 1
        due = size >= _LARGE_BYTES or self._next_seq % self._credit_every == 0
        if due and fields.get("type") not in ("end", "error"):
            with suppress(OmnibusError):  # what has arrived is still good; an outage shows after it
                await self.tell(Credit(seq=fields["seq"]))
        return _known_frame(fields)

    async def _next_message(self) -> Msg:
        # Silence is counted in ticks, so that a pause of this process is not blamed on the worker.
        # The first may have been under way already: a timer for every frame would cost a gateway a tenth.
        for _ in range(1 + round(wire.SILENCE_SECONDS / _TICK_SECONDS)):
            if self._inbox is None:
                raise OmnibusError("cancelled", "The request was cancelled.")
            if self._messages.empty() and self._broker.outages != self._outages:
                raise self._broker.unavailable()
            if not self._ticking:
                self._ticking = True
                asyncio.get_running_loop().call_later(_TICK_SECONDS, self._messages.put_nowait, None)
            if message := await self._messages.get():
                return message
            self._ticking = False
            self._broker.check_permitted(*self._subjects)
        raise OmnibusError("worker_lost", "The worker stopped answering.")


def _known_frame(fields: dict[str, Any]) -> Frame | None:
    schema = REPLIES.get(str(fields.get("type")))
    try:
        frame = schema.model_validate(fields) if schema else None
    except ValidationError as error:
        raise OmnibusError("internal", f"The worker sent a malformed `{fields['type']}` frame.") from error
    return frame if isinstance(frame, Frame) else None
