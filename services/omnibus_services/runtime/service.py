"""What the runtime needs of a stage."""

from collections.abc import AsyncGenerator, Awaitable, Callable
from typing import Any, Protocol

from omnibus.frames import Frame, Input

NextInput = Callable[[], Awaitable[Input]]
Frames = AsyncGenerator[Frame, None]


class Service(Protocol):
    stage: str
    capabilities: dict[str, Any]
    max_jobs: int  # unless the operator says otherwise

    async def accept(self, fields: dict[str, Any], next_input: NextInput | None) -> Frames:
        """Check a request at once, and return its job, which does nothing until it is iterated.

        `next_input` is given for a request with `more: true`. The job's last frame is an `End`.
        """
