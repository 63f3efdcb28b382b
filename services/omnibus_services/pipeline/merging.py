"""Runs stages at the same time, as one stream that one failure or one hang-up ends."""

import asyncio
from contextlib import aclosing

from omnibus.protocol.frames import Frame
from omnibus_services.runtime.service import Frames


async def merged(*streams: Frames) -> Frames:
    """Their frames as they come. Each runs one frame ahead at most, so back-pressure passes through."""
    outbox = asyncio.Queue[Frame | Exception | None](1)

    async def pump(stream: Frames) -> None:
        try:
            async with aclosing(stream):
                async for frame in stream:
                    await outbox.put(frame)
        except Exception as error:
            await outbox.put(error)
        else:
            await outbox.put(None)

    pumps = [asyncio.create_task(pump(stream)) for stream in streams]
    try:
        for _ in pumps:
            while (item := await outbox.get()) is not None:
                if isinstance(item, Exception):
                    raise item
                yield item
    finally:
        for task in pumps:
            task.cancel()
        await asyncio.wait(pumps)
