"""Times the engine's passes while a diagnostic asks for it."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import wraps
from typing import ParamSpec, TypeVar

import torch

P = ParamSpec("P")
R = TypeVar("R")
PassTimes = defaultdict[str, defaultdict[int, list[float]]]  # These are seconds, by name and then by rows.

_recordings: list[tuple[torch.device, PassTimes]] = []


def timed(name: str) -> Callable[[Callable[P, R]], Callable[P, R]]:
    """Mark a method that launches a pass over its first argument. Its arguments fill the fields of `name`."""

    def decorate(launch: Callable[P, R]) -> Callable[P, R]:
        @wraps(launch)
        def run(*arguments: P.args, **keywords: P.kwargs) -> R:
            if not _recordings:
                return launch(*arguments, **keywords)
            device, times = _recordings[-1]
            started = _time_when_idle(device)
            result = launch(*arguments, **keywords)
            rows = len(arguments[1])  # type: ignore[arg-type]
            times[name.format(*arguments[1:])][rows].append(_time_when_idle(device) - started)
            return result

        return run

    return decorate


@contextmanager
def record_passes(device: torch.device) -> Iterator[PassTimes]:
    """Within this block each pass waits for the device, so that none overlaps with another."""
    times: PassTimes = defaultdict(lambda: defaultdict(list))
    _recordings.append((device, times))
    try:
        yield times
    finally:
        _recordings.pop()


def _time_when_idle(device: torch.device) -> float:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter()
