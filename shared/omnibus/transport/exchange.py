"""An exchange is one attempt at a request, with its own inbox and the ordered replies that arrive there."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from nats.aio.msg import Msg
from pydantic import BaseModel, ValidationError

from omnibus.errors import OmnibusError
from omnibus.protocol import wire
from omnibus.protocol.frames import REPLIES, Cancel, Credit, End, Error, Frame, Part
from omnibus.transport.broker import Broker, is_no_responders

if TYPE_CHECKING:
    from nats.aio.subscription import Subscription

_TICK_SECONDS = 0.25
# Small frames are credited half a window at a time. A frame this large may take seconds to play, so it is
# credited at once.
_LARGE_BYTES = 16 * 1024
_PART_BYTES = 256 * 1024
_HEARTBEAT_BYTES = 64  # A larger message is no heartbeat.


class Exchange:
    def __init__(self, broker: Broker, window: int, on_credit: Callable[[int], None] | None = None) -> None:
        """`on_credit` is told how many inputs the worker has consumed, even while no frame is being read."""
        self._on_credit = on_credit
        self._broker = broker
        self._outages = broker.outages
        self._messages: asyncio.Queue[Msg | None] = asyncio.Queue()  # None marks a timer tick.
        self.answered = asyncio.Event()  # The worker, or the broker for want of one, has replied.
        self._read_ahead: Msg | None = None
        self._ticking = False
        self._inbox: Subscription | None = None
        self._subjects: tuple[str, ...] = ()
        self._control_subject = ""
        self._next_seq = 0
        self._credit_every = max(window // 2, 1)

    async def open(self, subject: str, request: bytes) -> None:
        # Each attempt has its own subscription, so the broker can tell the worker when the caller has gone.
        inbox = self._broker.new_inbox()
        self._inbox = await self._broker.subscribe(inbox, self._on_message)
        self._subjects = subject, inbox
        if len(request) <= wire.LARGE_REQUEST_BYTES:
            return await self._broker.publish(subject, request, inbox)
        async with self._broker.uploads:
            await self._broker.publish(subject, request, inbox)
            with suppress(TimeoutError):
                await asyncio.wait_for(self.answered.wait(), wire.SILENCE_SECONDS)

    async def send_parts(self, request: bytes) -> None:
        """Send each part once the last is acknowledged. Stop if the worker ends the job instead."""
        for part in wire.split(request, min(_PART_BYTES, self._broker.message_limit)):
            async with self._broker.uploads:
                await self.send_control(part)
                while True:
                    message = await self._next_message()
                    if is_no_responders(message) or "seq" in (fields := wire.unpack_reply(message.data)):
                        self._read_ahead = message
                        return
                    if fields.get("parts") == part.seq + 1:
                        break

    async def close(self) -> None:
        """Cancel the job, unless it has ended."""
        with suppress(OmnibusError):
            await self.send_control(Cancel())
        inbox, self._inbox, self._control_subject = self._inbox, None, ""
        if inbox:
            await self._broker.unsubscribe(inbox)

    async def send_control(self, message: BaseModel) -> None:
        if self._control_subject:
            await self._broker.publish(self._control_subject, wire.pack(wire.as_map(message)))

    async def next_frame(self) -> Frame:
        """Return the next frame of a known type, joined from its parts. An `error` frame is raised."""
        pieces = bytearray()
        while True:
            frame = await self._next_numbered()
            if isinstance(frame, Part):
                pieces += frame.data
                if not frame.last:
                    continue
                frame = _parse_frame(wire.unpack_reply(pieces) | {"seq": frame.seq})
                pieces.clear()
            if isinstance(frame, End | Error):
                self._control_subject = ""
            if isinstance(frame, Error):
                raise OmnibusError(frame.code, frame.message, frame.param, frame.stage)
            if frame is not None:
                return frame

    async def _on_message(self, message: Msg) -> None:
        self._control_subject = message.reply or self._control_subject
        self._messages.put_nowait(message)
        if self._on_credit and 0 < len(message.data) <= _HEARTBEAT_BYTES:
            with suppress(OmnibusError):  # The reader reports a malformed message.
                if isinstance(consumed := wire.unpack_reply(message.data).get("inputs"), int):
                    self._on_credit(consumed)
        self.answered.set()

    async def _next_numbered(self) -> Frame | None:
        while True:
            message, self._read_ahead = self._read_ahead or await self._next_message(), None
            if is_no_responders(message):
                raise OmnibusError("no_worker", "No worker is serving this model.")
            fields, size = wire.unpack_reply(message.data), len(message.data)
            message.data = b""  # nats-py keeps each subscription's last message alive.
            if "seq" in fields:
                break
        if fields["seq"] != self._next_seq:
            raise OmnibusError("worker_lost", "Part of the worker's output was lost on the way.")
        self._next_seq += 1
        credit_due = size >= _LARGE_BYTES or self._next_seq % self._credit_every == 0
        if credit_due and fields.get("type") not in ("end", "error"):
            # The frames that have arrived are still good, and an outage is reported after them.
            with suppress(OmnibusError):
                await self.send_control(Credit(seq=fields["seq"]))
        return _parse_frame(fields)

    async def _next_message(self) -> Msg:
        # Silence is counted in ticks, so that a pause of this process is not blamed on the worker. The first
        # tick may already be under way, since a timer for each frame would cost a gateway a tenth of its
        # time.
        for _ in range(1 + round(wire.SILENCE_SECONDS / _TICK_SECONDS)):
            if self._inbox is None:
                raise OmnibusError("cancelled", "The request was cancelled.")
            if self._messages.empty() and self._broker.outages != self._outages:
                raise self._broker.unavailable()
            if not self._ticking:
                self._ticking = True
                loop = asyncio.get_running_loop()
                # All exchanges tick at the same moments, so that hundreds of idle ones wake the process once.
                due = (round(loop.time() / _TICK_SECONDS) + 1) * _TICK_SECONDS
                loop.call_at(due, self._messages.put_nowait, None)
            if message := await self._messages.get():
                return message
            self._ticking = False
            self._broker.check_permitted(*self._subjects)
        raise OmnibusError("worker_lost", "The worker stopped answering.")


def _parse_frame(fields: dict[str, Any]) -> Frame | None:
    """Return the frame, or None if this release does not know its type."""
    schema = REPLIES.get(str(fields.get("type")))
    try:
        frame = schema.model_validate(fields) if schema else None
    except ValidationError as error:
        raise OmnibusError("internal", f"The worker sent a malformed `{fields['type']}` frame.") from error
    return frame if isinstance(frame, Frame) else None
