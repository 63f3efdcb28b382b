"""Tracks how far a caller's streamed input is ahead of its worker."""

import asyncio
from collections import deque

# This counts bytes, characters or codes. It is more than a request may have of text or codes, so a caller
# that sends all of those before it reads never waits.
INPUT_WINDOW = 256 * 1024


class InputCredit:
    def __init__(self) -> None:
        self.sent = 0
        self._unconsumed: deque[int] = deque()
        self._size = 0
        self._granted = asyncio.Event()

    def spend(self, size: int) -> None:
        """Record the next input."""
        self.sent += 1
        self._unconsumed.append(size or 1)
        self._size += size or 1

    def grant(self, consumed: int) -> None:
        """Record that the worker has consumed so many inputs in all."""
        while self._unconsumed and self.sent - len(self._unconsumed) < consumed:
            self._size -= self._unconsumed.popleft()
        self._granted.set()

    async def wait(self) -> None:
        """Return once there is room for another input."""
        while self._size >= INPUT_WINDOW:
            self._granted.clear()
            await self._granted.wait()
