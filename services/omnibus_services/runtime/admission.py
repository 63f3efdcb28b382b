"""How many jobs a worker runs, and how many more it holds."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from omnibus.cards import Load
from omnibus.errors import OmnibusError
from omnibus_services.runtime.caller import Caller


class Admission:
    def __init__(self, max_jobs: int, max_queue: int) -> None:
        self.load = Load(running=0, queued=0, max_jobs=max_jobs, max_queue=max_queue)
        self._slots = asyncio.Semaphore(max_jobs)

    @asynccontextmanager
    async def slot(self, caller: Caller) -> AsyncIterator[None]:
        """Hold a slot, first come first served."""
        must_wait = self._slots.locked()
        if must_wait:
            await self._queue(caller)
        else:
            await self._slots.acquire()
        self.load.running += 1
        try:
            if must_wait:
                await caller.confirm_present()
            yield
        finally:
            self.load.running -= 1
            self._slots.release()

    async def _queue(self, caller: Caller) -> None:
        if self.load.queued >= self.load.max_queue:
            raise OmnibusError("overloaded", "The worker and its queue are full. Try again shortly.")
        self.load.queued += 1
        try:
            await caller.beat()
            await self._slots.acquire()
        finally:
            self.load.queued -= 1
