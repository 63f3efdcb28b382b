"""Measures the memory that this process holds, for its cards."""

from collections.abc import Callable
from contextlib import suppress

import psutil

from omnibus.protocol.cards import Usage

_device: tuple[str, Callable[[], int]] = ("cpu", int)


def report_device(name: str, gpu_memory: Callable[[], int] = int) -> None:
    """The engine calls this as it opens a device, since the runtime imports no torch."""
    global _device
    _device = name, gpu_memory


class UsageMeter:
    def __init__(self, with_children: bool = True) -> None:
        self._process = psutil.Process()
        # A worker's children are its phonemizer, or its other ranks.
        self._children = self._process.children() if with_children else []

    def measure(self, idle: float = 0.0) -> Usage:
        # Listing the children reads every process of the machine, so it is done only when one has gone.
        if not all(child.is_running() for child in self._children):
            self._children = self._process.children()
        memory = 0
        for process in (self._process, *self._children):
            with suppress(psutil.Error):
                memory += process.memory_info().rss
        name, gpu_memory = _device
        return Usage(device=name, memory=memory, gpu_memory=gpu_memory(), idle=round(idle, 3))
