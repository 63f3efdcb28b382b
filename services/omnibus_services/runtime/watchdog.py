"""Notices a call of the model that has hung. A thread cannot be interrupted, so the process must end."""

import asyncio
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

# A call has hung if it uses no CPU for this long. One that keeps computing has its scheduler's limit.
BLOCKED_SECONDS = 15
_TICK_SECONDS = 0.5


@dataclass
class WatchedCall:
    # Time is counted in ticks, so that a pause of the whole process is not blamed on the call.
    limit: float
    seconds: float = 0.0
    blocked_seconds: float = 0.0
    cpu_seconds: float | None = None


_calls: dict[int, WatchedCall] = {}  # The keys identify the device threads.


@contextmanager
def watch_call(limit: float) -> Iterator[WatchedCall]:
    """Watch this thread until the block ends. Set `seconds` to zero whenever the call shows progress."""
    _calls[threading.get_ident()] = call = WatchedCall(limit)
    try:
        yield call
    finally:
        del _calls[threading.get_ident()]


async def wait_for_hang() -> str:
    """Return a description of the first call that hangs."""
    while True:
        await asyncio.sleep(_TICK_SECONDS)
        for thread, call in _calls.copy().items():
            previous, call.cpu_seconds = call.cpu_seconds, _cpu_seconds(thread)
            call.seconds += _TICK_SECONDS
            call.blocked_seconds = call.blocked_seconds + _TICK_SECONDS if call.cpu_seconds == previous else 0
            if call.blocked_seconds >= BLOCKED_SECONDS:
                return f"A call of the model has been blocked for {BLOCKED_SECONDS:g} s."
            if call.seconds >= call.limit:
                return f"A call of the model has run for {call.limit:g} s."


def _cpu_seconds(thread: int) -> float:
    if hasattr(time, "pthread_getcpuclockid"):
        return time.clock_gettime(time.pthread_getcpuclockid(thread))
    return time.monotonic()  # macOS has no clock for another thread, so only the limit applies there.
