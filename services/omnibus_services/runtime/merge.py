"""Merges concurrent streams into one. A failure or a cancellation ends them all."""

import asyncio
from contextlib import aclosing

from omnibus.protocol.frames import Frame
from omnibus_services.runtime.service import Frames


async def merge_streams(*streams: Frames) -> Frames:
    """Yield frames as they arrive. Each stream runs at most one frame ahead, so back-pressure reaches it."""
    queue = asyncio.Queue[Frame | Exception | None](1)

    async def pump(stream: Frames) -> None:
        try:
            async with aclosing(stream):
                async for frame in stream:
                    await queue.put(frame)
        except Exception as error:
            await queue.put(error)
        else:
            await queue.put(None)

    pumps = [asyncio.create_task(pump(stream)) for stream in streams]
    try:
        for _ in pumps:
            while (item := await queue.get()) is not None:
                if isinstance(item, Exception):
                    raise item
                yield item
    finally:
        for task in pumps:
            task.cancel()
        await asyncio.wait(pumps)
