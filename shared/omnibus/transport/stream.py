"""Represents a request in flight, as its caller sees it."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterable, AsyncIterator, Awaitable, Callable
from typing import Any, Self

from omnibus.errors import OmnibusError
from omnibus.protocol import wire
from omnibus.protocol.callers import caller
from omnibus.protocol.frames import End, Frame, Input, Progress, Ready
from omnibus.protocol.request_ids import request_id
from omnibus.protocol.retries import is_retry
from omnibus.transport.broker import Broker
from omnibus.transport.exchange import Exchange
from omnibus.transport.input_credit import InputCredit

# A frozen worker stays in its queue group and still gets its share of requests, so one retry is too few.
# It never answers, which tells it from a second worker that the request has killed.
_ATTEMPTS = 4


class Stream:
    """Yields a job's frames, of which `End` is the last. A failure raises `OmnibusError`.

    Use it with `async with`: leaving the block cancels the job. The worker runs at most
    `window` frames ahead of the reader. Until the first frame, a lost worker is replaced, once.
    `more` is read only as fast as the worker consumes it.
    """

    def __init__(
        self,
        broker: Broker,
        subject: str,
        request: dict[str, Any],
        more: AsyncIterable[str | list[int] | bytes] | None,
        window: int,
    ) -> None:
        self._broker = broker
        self._subject = subject
        self._envelope: dict[str, Any] = {"window": window, "more": more is not None}
        self._envelope |= {"caller": caller.get() or broker.id, "retry": is_retry.get()}
        if current_id := request_id.get():
            self._envelope["request_id"] = current_id
        self._packed = wire.pack(request | self._envelope | {"parts": False})
        self._in_parts = len(self._packed) > broker.message_limit
        self._more = more
        self._inputs: list[Input] = []  # These are kept so that a retry can send them again.
        self._credit = InputCredit()
        self._feeder: asyncio.Task[None] | None = None
        self._exchange = Exchange(broker, window)
        self._worker_ready = False
        self._attempts_left = _ATTEMPTS
        self._ended = False

    async def __aenter__(self) -> Self:
        if len(self._packed) > wire.MAX_REQUEST_BYTES:
            raise wire.too_large()
        try:
            await self._start_attempt()
        except BaseException:  # A large request waits for its turn, and may be cancelled meanwhile.
            await self.cancel()
            raise
        if self._more is not None:
            self._feeder = asyncio.create_task(self._feed(self._more))
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.cancel()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Frame:
        if self._ended:
            raise StopAsyncIteration
        if self._attempts_left == _ATTEMPTS:
            raise RuntimeError("Enter a stream with `async with` before reading it.")
        try:
            frame = await self._next_output()
        except OmnibusError:
            if self._feeder and self._feeder.done():
                self._feeder.result()  # If the input iterator failed, raise its error as the cause.
            raise
        self._attempts_left, self._packed = 0, b""  # A request is not retried once it has given output.
        self._inputs.clear()
        self._ended = isinstance(frame, End)
        return frame

    async def result(self) -> dict[str, Any]:
        """Run a job that has no output, in place of `async with`, and return the `result` of its end."""
        async with self:
            (end,) = [frame async for frame in self if isinstance(frame, End)]
        return end.result or {}

    async def cancel(self) -> None:
        """Stop the job, unless it has ended. Any further read raises `cancelled`."""
        self._attempts_left = 0
        if self._feeder and not self._feeder.done():
            self._feeder.cancel()
            self._feeder = None
        await self._exchange.close()

    async def _start_attempt(self) -> None:
        await self._exchange.close()
        self._attempts_left -= 1
        self._worker_ready = False
        on_credit = None if self._more is None else self._credit.grant
        self._exchange = Exchange(self._broker, self._envelope["window"], on_credit)
        first_message = wire.pack(self._envelope | {"parts": True}) if self._in_parts else self._packed
        await self._exchange.open(self._subject, first_message)

    async def _next_output(self) -> Frame:
        while True:
            try:
                if not isinstance(frame := await self._exchange.next_frame(), Ready):
                    return frame
                await self._send_the_rest()
            except OmnibusError as error:
                # A pipeline has already retried the stage that it lost.
                lost_own_worker = error.stage in (None, self._subject.split(".")[2])
                if error.code != "worker_lost" or not lost_own_worker:
                    raise
                if self._envelope["retry"] and self._exchange.answered.is_set():
                    message = "Two workers were lost during this request, and it may be the cause."
                    raise OmnibusError("worker_lost_twice", message, stage=error.stage) from None
                if not self._attempts_left:
                    raise
                self._envelope["retry"] = True
                if not self._in_parts:
                    self._packed = wire.pack(wire.unpack(self._packed) | self._envelope)
                await self._start_attempt()

    async def _send_the_rest(self) -> None:
        if self._in_parts:
            await self._exchange.send_parts(self._packed)
        for message in self._inputs:
            await self._exchange.send_control(message)
        self._worker_ready = True

    async def _feed(self, pieces: AsyncIterable[str | list[int] | bytes]) -> None:
        try:
            async for piece in pieces:
                if isinstance(piece, bytes):
                    size = min(wire.INPUT_CREDIT_BYTES, self._broker.message_limit - wire.FRAMING_BYTES)
                    for start in range(0, len(piece) or 1, size):
                        await self._send_input(Input(audio=piece[start : start + size]))
                else:
                    await self._send_input(
                        Input(text=piece) if isinstance(piece, str) else Input(codes=piece)
                    )
            await self._send_input(Input(last=True))
        except Exception:
            self._attempts_left = 0
            await self._exchange.close()
            raise

    async def _send_input(self, message: Input) -> None:
        message.seq = self._credit.sent
        self._credit.spend(len(message.audio or message.text or message.codes or ()))
        if self._attempts_left or not self._worker_ready:
            self._inputs.append(message)
        if self._worker_ready:
            await self._exchange.send_control(message)
        await self._credit.wait()


async def report_progress(
    frames: AsyncIterator[Frame], on_progress: Callable[[Progress], Awaitable[None]]
) -> AsyncGenerator[Frame, None]:
    """Pass each `Progress` frame to `on_progress`, and yield the others."""
    async for frame in frames:
        if isinstance(frame, Progress):
            await on_progress(frame)
        else:
            yield frame


async def prepend_frames(
    first: Frame, rest: AsyncIterator[Frame] | None = None
) -> AsyncGenerator[Frame, None]:
    """Yield a frame that was read ahead, and then the rest."""
    yield first
    del first  # The stream may last an hour, so free the frame now.
    if rest:
        async for frame in rest:
            yield frame
