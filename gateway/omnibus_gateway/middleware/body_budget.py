"""Makes large request bodies wait until they fit in the gateway's memory."""

import asyncio
import time
from typing import Any

from litestar.datastructures import Headers
from litestar.enums import ScopeType
from litestar.types import ASGIApp, Receive, Scope, Send

from omnibus import OmnibusError
from omnibus.protocol.callers import caller
from omnibus_gateway.dispatch.body_hold import release_body

# With one budget for both, half-read bodies could fill it and leave room to serve only one at a time.
ARRIVING_BYTES, SERVED_BYTES = 128 * 1024 * 1024, 256 * 1024 * 1024
# The server buffers this much for any connection, so it would save nothing to make such a body wait.
_SMALL_BYTES = 64 * 1024
# While others wait for its memory, a body must come this fast, and may fall only this far behind.
CONTENDED_BYTES_PER_SECOND, MAX_LAG_SECONDS = 250_000, 5.0


class _Budget:
    def __init__(self, capacity: int) -> None:
        self._reserve = capacity // 4
        self._callers: dict[object, str | None] = {}
        self.waiters = 0
        self._free = capacity
        self._held: dict[object, int] = {}
        self._released = asyncio.Event()

    async def hold(self, owner: object, count: int, size: int) -> None:
        """Hold the first `count` bytes of a body of `size`, once there is room for twice all of it.

        Room for the whole body means that the last one to go on can finish, so half-read ones never
        deadlock. The same again is left over for smaller bodies.
        """
        held = self._held.get(owner, 0)
        while self._free + held < size + max(size, self._reserve_for(owner)):
            self.waiters += 1
            try:
                await self._released.wait()
            finally:
                self.waiters -= 1
        self._free -= count - held
        self._held[owner], self._callers[owner] = count, caller.get()

    def _reserve_for(self, owner: object) -> int:
        """A caller that holds another body must leave the reserve free for the other callers."""
        others = (name for other, name in self._callers.items() if other is not owner)
        return self._reserve if caller.get() in others else 0

    def release(self, owner: object) -> None:
        self._callers.pop(owner, None)
        if held := self._held.pop(owner, 0):
            self._free += held
            self._released.set()
            self._released.clear()


class BodyBudgetMiddleware:
    """Counts the bytes that have come, never those declared, so a silent client holds nothing.

    A body counts until its worker's first output, or else until its response starts.
    Litestar calls one instance to wrap every route, so all routes share the budgets.
    """

    def __init__(self) -> None:
        self._arriving, self._served = _Budget(ARRIVING_BYTES), _Budget(SERVED_BYTES)

    def __call__(self, app: ASGIApp) -> ASGIApp:
        async def middleware(scope: Scope, receive: Receive, send: Send) -> None:
            if scope["type"] != ScopeType.HTTP:
                return await app(scope, receive, send)
            owner, count, lag = object(), 0, 0.0

            async def receive_within_budget() -> Any:
                nonlocal count, lag
                started = time.monotonic()
                message: Any = await receive()
                count += (size := len(message.get("body", b"")))
                if message["type"] == "http.request" and count > _SMALL_BYTES:
                    if message.get("more_body"):
                        lag += time.monotonic() - started - size / CONTENDED_BYTES_PER_SECOND
                        lag = max(lag, 0) if self._arriving.waiters else 0
                        if lag > MAX_LAG_SECONDS:
                            raise _too_slow()
                        await self._arriving.hold(owner, count, _largest_size(scope))
                    else:
                        await self._served.hold(owner, count, count)
                        self._arriving.release(owner)
                return message

            def release() -> None:
                self._arriving.release(owner)
                self._served.release(owner)

            async def release_and_send(message: Any) -> None:
                release()
                await send(message)

            release_body.set(release)
            try:
                await app(scope, receive_within_budget, release_and_send)
            finally:
                release()

        return middleware


def _too_slow() -> OmnibusError:
    return OmnibusError(
        "caller_stalled",
        f"The body came at under {CONTENDED_BYTES_PER_SECOND:,} bytes a second while others waited for its "
        "memory. Try again, or send a smaller one.",
    )


def _largest_size(scope: Any) -> int:
    """Litestar refuses a length over the route's limit before it reads. A chunked body declares none."""
    declared = Headers.from_scope(scope).get("content-length")
    return int(declared or scope["route_handler"].resolve_request_max_body_size())
