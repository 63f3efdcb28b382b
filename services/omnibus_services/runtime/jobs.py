"""The words in which a model's code for one request is written.

A job is a plain generator. It yields a `Call` to have work done on the device, a `Wait` for
something off it, and frames for its caller, of which an `End` is the last.
"""

import time
from collections.abc import Awaitable, Callable, Generator, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

from omnibus.frames import Frame


@dataclass(frozen=True)
class Batched:
    """An operation that runs once over the arguments of several jobs, and gives a result for each."""

    run: Callable[[list[Any]], Sequence[Any]]
    max_batch: int
    stateless: bool  # if so, a failed batch can be tried again one member at a time


@dataclass(frozen=True)
class Call:
    """Run an operation on a device thread. Only calls with equal keys share a batch."""

    operation: Batched | Callable[[Any], Any]
    argument: Any
    key: Hashable = None
    abort: Callable[[], None] | None = (
        None  # cuts a long run short, from another thread, if its job is cancelled
    )


@dataclass(frozen=True)
class Wait:
    """Await something on the event loop, while the device serves other jobs."""

    on: Callable[[], Awaitable[Any]]


Job = Generator[Call | Wait | Frame, Any, None]


class Listener:
    """Someone who plays a job's audio as it comes, at `speed` times the model's own pace."""

    def __init__(self, speed: float = 1.0) -> None:
        self.speed = speed
        self.dry_at: float | None = None  # when the audio sent so far will have been played

    @property
    def buffered_seconds(self) -> float:
        return 0.0 if self.dry_at is None else max(self.dry_at - time.monotonic(), 0.0)

    def give(self, model_seconds: float) -> None:
        self.dry_at = time.monotonic() + self.buffered_seconds + model_seconds / self.speed
