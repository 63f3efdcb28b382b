"""Implements the liveness check of a worker, which has no port and so touches a file periodically."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from pathlib import Path

from omnibus.errors import SetupError

TOUCH_SECONDS = 2


@asynccontextmanager
async def heartbeat_file(file: Path | None) -> AsyncIterator[None]:
    async def keep_touching() -> None:
        while file:
            await asyncio.sleep(TOUCH_SECONDS)
            with suppress(OSError):
                await asyncio.to_thread(file.touch)

    try:
        if file:
            await asyncio.to_thread(file.touch)
    except OSError as error:
        raise SetupError(f"Cannot write {file}: {error.strerror}. Choose another --health-file.") from None
    task = asyncio.create_task(keep_touching())
    try:
        yield
    finally:
        task.cancel()
