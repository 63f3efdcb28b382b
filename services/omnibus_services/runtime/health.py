"""Implements the liveness check of a worker, which has no port and so touches a file periodically."""

import asyncio
import faulthandler
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from pathlib import Path

from omnibus.errors import SetupError

TOUCH_SECONDS = 2
# A call that never releases the GIL freezes the event loop. Docker restarts only a process that has ended, so
# a thread in C ends it after this long.
FROZEN_SECONDS = 30


@asynccontextmanager
async def heartbeat_file(file: Path | None, content: str = "") -> AsyncIterator[None]:
    """Write `content`, for whoever waits for this process to be ready, and then keep the file fresh."""

    async def keep_touching() -> None:
        while file:
            faulthandler.dump_traceback_later(FROZEN_SECONDS, exit=True)
            await asyncio.sleep(TOUCH_SECONDS)
            with suppress(OSError):
                await asyncio.to_thread(file.touch)

    try:
        if file:
            await asyncio.to_thread(file.write_text, content)
    except OSError as error:
        raise SetupError(f"Cannot write {file}: {error.strerror}. Choose another --health-file.") from None
    task = asyncio.create_task(keep_touching())
    try:
        yield
    finally:
        task.cancel()
        faulthandler.cancel_dump_traceback_later()
