"""Defines the types with which a model's code for one request is written.

A job is a plain generator. It yields a `Call` to run work on a device thread, a `Wait` to await something on
the event loop, an `Until` to wait for memory, and frames for its caller, the last of which is an `End`.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable, Generator, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar, cast

from omnibus.playback import PlaybackClock
from omnibus.protocol.frames import Frame

ResultT = TypeVar("ResultT")


@dataclass(frozen=True)
class Batched:
    """A batched operation runs once over the arguments of several jobs, and gives a result for each.

    A result that is an exception is raised in its job alone.
    """

    run: Callable[[list[Any]], Sequence[Any]]
    max_batch: int
    stateless: bool  # A batch that fails has changed nothing, so it is retried one call at a time.
    prefill: bool = False  # New streams make this call before the ones that they can share with the others.


# This result of a batched operation leaves the call queued, so its job is resumed only when there is output.
AGAIN = object()


@dataclass(frozen=True)
class Reporting:
    """Wraps an operation that cannot pause, such as a library's own loop, and sends frames while it runs.

    `run` receives its argument and a function that sends a frame, which raises once the job is cancelled.
    """

    run: Callable[[Any, Callable[[Frame], None]], Any]


Part = Callable[[], Any]


@dataclass(frozen=True)
class Parallel:
    """Wraps an operation that can use idle device threads. Its result is the list of its parts' results.

    When the call's turn comes, `split` receives its argument and the number of threads that no other job
    wants, its own included. It must quickly return at least one independent part, and at most that many.
    A job that arrives meanwhile waits for a part to end, so keep them short.
    """

    split: Callable[[Any, int], Sequence[Part]]


@dataclass(frozen=True)
class Call:
    """Run an operation on a device thread. Only calls with equal keys share a batch."""

    operation: Batched | Reporting | Parallel | Callable[[Any], Any]
    argument: Any
    key: Hashable = None
    # If the job is cancelled, another thread calls this to interrupt a long operation.
    abort: Callable[[], None] | None = None


@dataclass(frozen=True)
class Wait:
    """Await something on the event loop, while the device serves other jobs.

    Another job may take this one's slot of the KV cache meanwhile, so a job must hold none while it waits.
    """

    on: Callable[[], Awaitable[Any]]


@dataclass(frozen=True)
class Until:
    """Pause until other jobs have freed memory. The device thread checks the condition, so keep it quick."""

    condition: Callable[[], bool]


# A job yields this between segments, to let a waiting job have a slot of the KV cache.
YIELD_SLOT = Wait(lambda: asyncio.sleep(0))

Job = Generator[Call | Wait | Until | Frame, Any, None]


def run_inline(job: Job) -> list[Frame]:
    """Run a job on this thread, as a warm-up does, and return its frames. A `Wait` is skipped."""
    frames: list[Frame] = []
    run_inline_for_result(job, frames.append)
    return frames


def run_inline_for_result(
    generator: Generator[Any, Any, ResultT], report: Callable[[Frame], None] = lambda _: None
) -> ResultT:
    """Run a part of a job on this thread, and return the generator's return value."""
    result = None
    while True:
        try:
            item, result = generator.send(result), None
        except StopIteration as end:
            return cast("ResultT", end.value)
        if isinstance(item, Call):
            while (result := run_calls([item], report)[0]) is AGAIN:
                pass
            if isinstance(result, Exception):
                raise result
        elif isinstance(item, Frame):
            report(item)


def run_calls(calls: list[Call], report: Callable[[Frame], None]) -> Sequence[Any]:
    """Run one batch, and return the result of each call."""
    operation = calls[0].operation
    if isinstance(operation, Batched):
        return operation.run([call.argument for call in calls])
    if isinstance(operation, Reporting):
        return [operation.run(calls[0].argument, report)]
    if isinstance(operation, Parallel):
        return [[part() for part in operation.split(calls[0].argument, 1)]]
    return [operation(calls[0].argument)]


class Listener(PlaybackClock):
    """Tracks the buffer of a client that plays a job's audio live, at `speed` times the model's tempo."""

    def __init__(self, speed: float = 1.0) -> None:
        super().__init__()
        self.speed = speed

    @property
    def buffered_seconds(self) -> float:
        return self.buffered_at(time.monotonic())

    def add_audio(self, model_seconds: float) -> None:
        """Append audio to the buffer. Its length is measured before `speed` is applied."""
        self.extend(model_seconds / self.speed, time.monotonic())
