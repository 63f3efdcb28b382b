"""Starts an answer before its turn is confirmed, and holds it back."""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import aclosing

from omnibus import Audio, End, Frame, OmnibusError
from omnibus_gateway.realtime.items import Item
from omnibus_gateway.realtime.settings import Settings

_MAX_HELD_FRAMES = 256


class Draft:
    """Runs ahead up to the first audio. Beyond that, the workers wait for credit."""

    def __init__(
        self,
        settings: Settings,
        items: list[Item],
        frames: AsyncGenerator[Frame, None],
        tasks: asyncio.TaskGroup,
    ) -> None:
        self._settings = settings
        self._items = items
        self._held = asyncio.Queue[Frame | OmnibusError](_MAX_HELD_FRAMES)
        self._task = tasks.create_task(self._read_ahead(frames))

    def answers(self, settings: Settings, items: list[Item]) -> bool:
        return settings == self._settings and items == self._items

    def discard(self) -> None:
        self._task.cancel()

    async def release(self) -> AsyncGenerator[Frame, None]:
        while True:
            if isinstance(frame := await self._held.get(), OmnibusError):
                raise frame
            self._held.task_done()
            yield frame
            if isinstance(frame, End):
                return

    async def _read_ahead(self, frames: AsyncGenerator[Frame, None]) -> None:
        try:
            async with aclosing(frames):
                async for frame in frames:
                    await self._held.put(frame)
                    if isinstance(frame, Audio):
                        await self._held.join()
        except OmnibusError as error:
            await self._held.put(error)
