"""The words in which a model's code for one request is written.

A job is a plain generator. It yields a `Call` to have work done on the device, a `Wait` for
something off it, and frames for its caller, of which an `End` is the last.
"""

import time
from collections.abc import Awaitable, Callable, Generator, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar, cast

from omnibus.playback import PlaybackClock
from omnibus.protocol.frames import Frame

Result = TypeVar("Result")


@dataclass(frozen=True)
class Batched:
    """An operation that runs once over the arguments of several jobs, and gives a result for each."""

    run: Callable[[list[Any]], Sequence[Any]]
    max_batch: int
    stateless: bool  # if so, a failed batch can be tried again one member at a time


@dataclass(frozen=True)
class Reporting:
    """An operation that cannot pause, such as a library's own loop, and sends its frames as it goes.

    It is given its argument and a function that sends one. That raises once the job is cancelled.
    """

    run: Callable[[Any, Callable[[Frame], None]], Any]


@dataclass(frozen=True)
class Call:
    """Run an operation on a device thread. Only calls with equal keys share a batch."""

    operation: Batched | Reporting | Callable[[Any], Any]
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


def run_inline(job: Job) -> list[Frame]:
    """Run a job of calls on this thread, as a warm-up does."""
    frames: list[Frame] = []
    run_inline_for_result(job, frames.append)
    return frames


def run_inline_for_result(
    work: Generator[Any, Any, Result], report: Callable[[Frame], None] = lambda _: None
) -> Result:
    """The same for a part of a job, which returns something."""
    result = None
    while True:
        try:
            item, result = work.send(result), None
        except StopIteration as end:
            return cast("Result", end.value)
        if isinstance(item, Call):
            (result,) = run_calls([item], report)
        elif isinstance(item, Frame):
            report(item)


def run_calls(calls: list[Call], report: Callable[[Frame], None]) -> Sequence[Any]:
    """The result of each call of one batch."""
    operation = calls[0].operation
    if isinstance(operation, Batched):
        return operation.run([call.argument for call in calls])
    if isinstance(operation, Reporting):
        return [operation.run(calls[0].argument, report)]
    return [operation(calls[0].argument)]


class Listener(PlaybackClock):
    """The buffer of a client that plays a job's audio as it arrives, at `speed` times the model's tempo."""

    def __init__(self, speed: float = 1.0) -> None:
        super().__init__()
        self.speed = speed

    @property
    def buffered_seconds(self) -> float:
        return self.buffered_at(time.monotonic())

    def give(self, model_seconds: float) -> None:
        """Append audio to the buffer. Its length is measured before `speed` is applied."""
        self.extend(model_seconds / self.speed, time.monotonic())
