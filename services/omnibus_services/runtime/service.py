"""Defines the interface between the runtime and a stage."""

from collections.abc import AsyncGenerator, Awaitable, Callable
from contextvars import ContextVar
from typing import Any, Literal, Protocol

from omnibus.errors import invalid_field, unsupported_field
from omnibus.protocol.frames import Frame, Input

NextInput = Callable[[], Awaitable[Input]]
Frames = AsyncGenerator[Frame, None]

# A job awaits this before it changes stored state. It cancels the job if the caller has gone.
confirm_caller: ContextVar[Callable[[], Awaitable[None]]] = ContextVar("confirm_caller")


class Service(Protocol):
    stage: str
    capabilities: dict[str, Any]
    max_jobs: int  # The operator may override this default.

    async def accept(self, fields: dict[str, Any], next_input: NextInput | None) -> Frames:
        """Check a request at once, and return its job, which does nothing until it is iterated.

        `next_input` is given for a request with `more: true`. The job's last frame is an `End`.
        """


def refuse_more(next_input: NextInput | None) -> None:
    """Refuse streamed input, for a stage that needs its whole input at the start."""
    if next_input:
        raise unsupported_field("more", "This stage takes its input at once. Leave the field out.")


def check_input_kind(more: Input, kind: Literal["text", "codes", "audio"]) -> None:
    """Refuse streamed input of any kind but the one that the stage takes."""
    for other in ("text", "codes", "audio"):
        if other != kind and getattr(more, other) is not None:
            raise invalid_field(other, f"This stage takes its input as `{kind}`.")
