"""Keeps a device thread from outrunning the event loop, so that load cannot decide who shares a batch."""

import asyncio


def wait_for_event_loop(loop):
    """Block this thread until `loop` has passed on every frame that it has been sent."""

    async def run_ready_callbacks():
        for _ in range(10):  # A frame takes a few iterations to reach its reader.
            await asyncio.sleep(0)

    asyncio.run_coroutine_threadsafe(run_ready_callbacks(), loop).result(timeout=60)
