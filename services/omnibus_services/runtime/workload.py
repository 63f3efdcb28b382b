"""Describes a request to admission control and to the scheduler, which share a worker out by it."""

from contextvars import ContextVar
from dataclasses import dataclass

# Work on more audio than this is long, and yields to short work.
LONG_SECONDS = 30


@dataclass(eq=False)
class Workload:
    caller: str = ""  # Publishers that name no caller share this one.
    audio_seconds: float = 0.0  # The request speaks or transcribes about this much.
    suspended: bool = False  # The job has started, and now holds no admission slot.
    is_live: bool = False  # The job follows a live source, and lasts as long as that does.

    @property
    def is_long(self) -> bool:
        return self.audio_seconds > LONG_SECONDS


current_workload: ContextVar[Workload | None] = ContextVar("current_workload", default=None)


def expect_audio(seconds: float) -> None:
    """Record that the current request works on at least this much audio. A stage calls this in `accept`."""
    if workload := current_workload.get():
        workload.audio_seconds = max(workload.audio_seconds, seconds)


def expect_live_input() -> None:
    """Record that the current request follows a live source. A stage calls this in `accept`.

    Such a job can neither wait nor finish. So it keeps its admission slot, and a shutdown ends it at once.
    """
    if workload := current_workload.get():
        workload.is_live = True
