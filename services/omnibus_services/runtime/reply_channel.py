"""Implements a worker's channel to the caller of one job.

It sends numbered frames and receives control messages.
"""

import asyncio
import time
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import AbstractContextManager, asynccontextmanager, suppress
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
from omnibus_services.runtime.handover import CLAIM

# This is twice as often as the protocol promises, since a heartbeat also detects a caller that has gone.
HEARTBEAT_SECONDS = 0.5
# Heartbeats are rounded to multiples of this, so that those of many idle jobs share one write to the broker.
_HEARTBEAT_GRID_SECONDS = 0.125
# Beyond this, a stalled reader makes the broker block all of the worker's other callers.
MAX_UNWINDOWED_BYTES = 20 * 1024 * 1024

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
        idle: Callable[[], AbstractContextManager[None]],
    ) -> None:
        """`idle` surrounds each wait for the caller's credit or input."""
        self.window: int | None = None
        self._broker = broker
        self._inbox = inbox
        self._control = control
        self._stop = stop
        self._hand_over = hand_over
        self._idle = idle
        self.received_bytes = 0  # This leaves out the inputs that have been consumed.
        self._frames_sent = 0
        self._sent_bytes = 0
        self._sent_at = time.monotonic()
        self._frames_consumed = 0
        self._credited = asyncio.Event()
        self._echoed = asyncio.Event()
        self._parts: asyncio.Queue[Part] = asyncio.Queue()
        self._inputs: deque[tuple[Input, int]] = deque()  # Each has its size on the wire.
        self._input_arrived = asyncio.Event()
        self._uncredited_bytes = 0
        self._received = {"part": 0, "input": 0}

    @asynccontextmanager
    async def open(self) -> AsyncIterator[None]:
        """Receive control messages and send heartbeats until the block ends."""
        subscription = await self._broker.subscribe(self._control, self._receive)
        heartbeats = asyncio.create_task(self._heartbeat_loop())
        try:
            yield
        finally:
            heartbeats.cancel()
            await self._broker.unsubscribe(subscription)

    async def send_heartbeat(self, parts: int | None = None) -> None:
        self._uncredited_bytes = 0
        consumed = self._received["input"] - len(self._inputs)
        await self._publish(wire.pack(wire.as_map(Heartbeat(parts=parts, inputs=consumed or None))))

    async def confirm_caller(self) -> None:
        """Return only if the caller is still subscribed.

        If it has gone, the broker's 503 for the heartbeat stops the job before the echo comes back.
        """
        self._echoed.clear()
        await self.send_heartbeat()
        await self._broker.publish(self._control, _ECHO)
        await self._echoed.wait()

    async def send(self, frame: Frame) -> None:
        """Send a frame of any size, as the caller's credit allows."""
        for fields in split_frame(frame, self._broker.message_limit):
            if self.window is None and self._sent_bytes > MAX_UNWINDOWED_BYTES:
                message = "window: Output beyond 20 MiB needs a `window` in the request, and `credit`."
                raise OmnibusError("window_required", message, "window")
            while self.window is not None and self._frames_sent - self._frames_consumed >= self.window:
                self._credited.clear()
                async with wire.stall_timeout("took no output"):
                    with self._idle():
                        await self._credited.wait()
            await self._send_numbered(fields)

    async def fail(self, error: OmnibusError, stage: str) -> None:
        """Send an error without waiting for credit, so that even a stalled caller is told."""
        frame = Error(code=error.code, message=error.message, param=error.param, stage=error.stage or stage)
        await self._send_numbered(wire.as_map(frame))

    async def receive_request(self) -> dict[str, Any]:
        """Send `ready`, and receive a request that comes in parts."""
        await self.send(Ready())
        packed = bytearray()
        while True:
            async with wire.stall_timeout("sent no part"):
                part = await self._parts.get()
            packed += part.data
            if part.last:
                return wire.unpack(packed)

    async def next_input(self) -> Input:
        """Return the next input. Queued audio is joined, so that a job that is behind catches up."""
        if not self._inputs:
            self._input_arrived.clear()
            async with wire.stall_timeout("sent no input"):
                with self._idle():
                    await self._input_arrived.wait()
        more, size = self._inputs.popleft()
        while size < wire.INPUT_CREDIT_BYTES and self._inputs and _can_join(more, self._inputs[0][0]):
            following, following_size = self._inputs.popleft()
            following.audio = (more.audio or b"") + (following.audio or b"")
            more, size = following, size + following_size
        self.received_bytes -= size
        self._uncredited_bytes += size
        if self._uncredited_bytes >= wire.INPUT_CREDIT_BYTES:
            await self.send_heartbeat()
        return more

    async def _send_numbered(self, fields: dict[str, Any]) -> None:
        packed = wire.pack(fields | {"seq": self._frames_sent})
        await self._publish(packed)
        self._frames_sent += 1
        self._sent_bytes += len(packed)

    async def _publish(self, packed: bytes) -> None:
        self._sent_at = time.monotonic()
        await self._broker.publish(self._inbox, packed, self._control)

    async def _heartbeat_loop(self) -> None:
        with suppress(OmnibusError):  # The worker stops its jobs when it loses the broker.
            while True:
                sent_at = self._sent_at
                due = sent_at + HEARTBEAT_SECONDS + _HEARTBEAT_GRID_SECONDS / 2
                await asyncio.sleep(due - due % _HEARTBEAT_GRID_SECONDS - time.monotonic())
                if self._sent_at == sent_at:
                    await self.send_heartbeat()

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
                parts_before = self._received["part"]
                self._handle_message(wire.unpack(message.data), len(message.data))
                if (parts := self._received["part"]) > parts_before:
                    await self.send_heartbeat(parts)
            except OmnibusError as error:
                self._stop(error)

    def _handle_message(self, fields: dict[str, Any], size: int) -> None:
        schema = CONTROLS.get(str(fields.get("type")))
        non_null = {key: value for key, value in fields.items() if value is not None}
        match validate_fields(schema, non_null) if schema else None:
            case Cancel():
                raise OmnibusError("cancelled", "The request was cancelled.")
            case Credit(seq=seq):
                self._frames_consumed = max(self._frames_consumed, min(seq + 1, self._frames_sent))
                self._credited.set()
            case Part() as part:
                self._check_and_count(part, len(part.data))
                self._parts.put_nowait(part)
            case Input() as more:
                self._check_and_count(more, size)
                self._inputs.append((more, size))
                self._input_arrived.set()

    def _check_and_count(self, message: Part | Input, size: int) -> None:
        if message.seq != (expected := self._received[message.type]):
            raise invalid_field("seq", f"Expected {message.type} {expected}, but got {message.seq}.")
        self._received[message.type] += 1
        self.received_bytes += size
        if self.received_bytes > wire.MAX_REQUEST_BYTES:
            if isinstance(message, Part):
                raise wire.too_large()
            raise OmnibusError(
                "too_large",
                f"Over {wire.MAX_REQUEST_BYTES >> 20} MiB of input are waiting. "
                "Send it only as the `inputs` of `wait` frames show that it is consumed.",
            )


def _can_join(first: Input, second: Input) -> bool:
    is_audio = all((each.text, each.codes) == (None, None) for each in (first, second))
    return is_audio and not first.last


def split_frame(frame: Frame, limit: int) -> Iterator[dict[str, Any]]:
    """Split a frame into messages of at most `limit` bytes: audio by time, and anything else into parts."""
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
