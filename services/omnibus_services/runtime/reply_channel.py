"""A worker's line to the caller of one job: numbered frames out, control messages in."""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import asynccontextmanager, suppress
from typing import Any

from nats.aio.msg import Msg

from omnibus.errors import OmnibusError, invalid_field, validate_fields
from omnibus.protocol import wire
from omnibus.protocol.frames import (
    CONTROLS,
    Audio,
    Cancel,
    Credit,
    Error,
    Frame,
    Heartbeat,
    Input,
    Part,
    Ready,
)
from omnibus.protocol.subjects import is_inbox
from omnibus.transport.broker import Broker, is_no_responders
from omnibus_services.runtime.tickets import CLAIM

# Twice as often as the protocol promises: a beat is also how we learn that a caller has gone.
BEAT_SECONDS = 0.5
# Beyond this, a reader that stalls makes the broker hold up all of the worker's other callers.
MAX_UNWINDOWED_BYTES = 20 * 1024 * 1024

_WAIT = wire.pack(wire.as_map(Heartbeat()))
_ECHO = wire.pack({"type": "echo"})
_SEQ_BYTES = len(wire.pack({"seq": 2**63}))


class ReplyChannel:
    def __init__(
        self,
        broker: Broker,
        inbox: str,
        control: str,
        stop: Callable[[OmnibusError], None],
        hand_over: Callable[[str], Awaitable[None]],
    ) -> None:
        self.window: int | None = None
        self._broker = broker
        self._inbox = inbox
        self._control = control
        self._stop = stop
        self._hand_over = hand_over
        self._sent = 0
        self._sent_bytes = 0
        self._sent_at = time.monotonic()
        self._consumed = 0
        self._credited = asyncio.Event()
        self._echoed = asyncio.Event()
        self._parts: asyncio.Queue[Part] = asyncio.Queue()
        self._inputs: asyncio.Queue[Input] = asyncio.Queue()
        self._received = {"part": 0, "input": 0}
        self._received_bytes = 0

    @asynccontextmanager
    async def attended(self) -> AsyncIterator[None]:
        """Listen to the caller, and tell it that the job is alive."""
        subscription = await self._broker.subscribe(self._control, self._receive)
        beating = asyncio.create_task(self._keep_beating())
        try:
            yield
        finally:
            beating.cancel()
            await self._broker.unsubscribe(subscription)

    async def beat(self) -> None:
        await self._publish(_WAIT)

    async def confirm_present(self) -> None:
        """If the caller has gone, the broker's 503 for this beat stops the job before our echo is back."""
        self._echoed.clear()
        await self.beat()
        await self._broker.publish(self._control, _ECHO)
        await self._echoed.wait()

    async def send(self, frame: Frame) -> None:
        """Send a frame of any size, as the caller's credit allows."""
        for fields in _fitted(frame, self._broker.message_limit):
            if self.window is None and self._sent_bytes > MAX_UNWINDOWED_BYTES:
                message = "window: Output beyond 20 MiB needs a `window` in the request, and `credit`."
                raise OmnibusError("window_required", message, "window")
            while self.window is not None and self._sent - self._consumed >= self.window:
                self._credited.clear()
                async with wire.stall_timeout("took no output"):
                    await self._credited.wait()
            await self._send_numbered(fields)

    async def fail(self, error: OmnibusError, stage: str) -> None:
        """An error needs no credit, or a stalled caller could never be told."""
        frame = Error(code=error.code, message=error.message, param=error.param, stage=error.stage or stage)
        await self._send_numbered(wire.as_map(frame))

    async def receive_request(self) -> dict[str, Any]:
        """Ask for a request that comes in parts."""
        await self.send(Ready())
        packed = bytearray()
        while True:
            async with wire.stall_timeout("sent no part"):
                part = await self._parts.get()
            packed += part.data
            if part.last:
                return wire.unpack(packed)

    async def next_input(self) -> Input:
        async with wire.stall_timeout("sent no input"):
            return await self._inputs.get()

    async def _send_numbered(self, fields: dict[str, Any]) -> None:
        packed = wire.pack(fields | {"seq": self._sent})
        await self._publish(packed)
        self._sent += 1
        self._sent_bytes += len(packed)

    async def _publish(self, packed: bytes) -> None:
        self._sent_at = time.monotonic()
        await self._broker.publish(self._inbox, packed, self._control)

    async def _keep_beating(self) -> None:
        with suppress(OmnibusError):  # the worker stops its jobs when the broker goes
            while True:
                await asyncio.sleep(self._sent_at + BEAT_SECONDS - time.monotonic())
                if time.monotonic() - self._sent_at >= BEAT_SECONDS:
                    await self.beat()

    async def _receive(self, message: Msg) -> None:
        if message.data == _ECHO:
            self._echoed.set()
        elif message.data == CLAIM:
            if is_inbox(message.reply):
                await self._hand_over(message.reply)
        elif is_no_responders(message):
            self._stop(OmnibusError("cancelled", "The caller has gone."))
        else:
            try:
                self._obey(wire.unpack(message.data), len(message.data))
            except OmnibusError as error:
                self._stop(error)

    def _obey(self, fields: dict[str, Any], size: int) -> None:
        schema = CONTROLS.get(str(fields.get("type")))
        given = {key: value for key, value in fields.items() if value is not None}
        match validate_fields(schema, given) if schema else None:
            case Cancel():
                raise OmnibusError("cancelled", "The request was cancelled.")
            case Credit(seq=seq):
                self._consumed = max(self._consumed, min(seq + 1, self._sent))
                self._credited.set()
            case Part() as part:
                self._count(part, len(part.data))
                self._parts.put_nowait(part)
            case Input() as more:
                self._count(more, size)
                self._inputs.put_nowait(more)

    def _count(self, message: Part | Input, size: int) -> None:
        if message.seq != (expected := self._received[message.type]):
            raise invalid_field("seq", f"Expected {message.type} {expected}, but got {message.seq}.")
        self._received[message.type] += 1
        self._received_bytes += size
        if self._received_bytes > wire.MAX_REQUEST_BYTES:
            raise wire.too_large()


def _fitted(frame: Frame, limit: int) -> Iterator[dict[str, Any]]:
    """A frame as messages within `limit`: audio is split by time, and anything else into parts."""
    if isinstance(frame, Audio):
        length = frame.samples.shape[-1]
        step = (limit - wire.FRAMING_BYTES) * length // max(frame.samples.nbytes, 1) or 1
        for start in range(0, length, step):
            yield wire.as_map(frame.model_copy(update={"samples": frame.samples[..., start : start + step]}))
        return
    fields = wire.as_map(frame)
    del fields["seq"]
    packed = wire.pack(fields)
    if len(packed) + _SEQ_BYTES <= limit:
        yield fields
    else:
        yield from map(wire.as_map, wire.split(packed, limit))
