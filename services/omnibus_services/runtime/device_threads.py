"""Starts the threads that run a model, with the model's device as their current one."""

import threading
from collections.abc import Callable
from contextvars import ContextVar

# CUDA's current device belongs to a thread, and is the first GPU in every new one. Streams, events, pinned
# memory and Triton's launches all go by it. Placing a model sets this to the function that selects its GPU.
select_device: ContextVar[Callable[[], None]] = ContextVar("select_device", default=lambda: None)


def start_device_thread(target: Callable[[], None], name: str) -> None:
    select = select_device.get()

    def run() -> None:
        select()
        target()

    threading.Thread(target=run, name=name, daemon=True).start()
