"""Starts the threads that load and run a model."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextvars import ContextVar
from typing import TypeVar

T = TypeVar("T")

# CUDA's current device belongs to a thread, and is the first GPU in every new one. Streams, events, pinned
# memory and Triton's launches all go by it. Placing a model sets this to the function that selects its GPU.
select_device: ContextVar[Callable[[], None]] = ContextVar("select_device", default=lambda: None)
# On a loading thread, this list takes the one loop that the thread runs afterwards.
_next_loop: ContextVar[list[Callable[[], None]] | None] = ContextVar("next_loop", default=None)


def load_on_device_thread(load: Callable[[], T]) -> T:
    """Run `load` on a new thread, which then becomes the first device thread that `load` asked for.

    cuDNN's plans and OpenMP's team belong to a thread too, so only that thread gains from a warm-up.
    """
    loaded: Future[T] = Future()
    handed_over = [loaded]  # The thread lives on, and must not keep the model in memory.

    def run() -> None:
        loops: list[Callable[[], None]] = []
        _next_loop.set(loops)
        try:
            handed_over[0].set_result(load())
        except BaseException as error:
            return handed_over.pop().set_exception(error)
        handed_over.clear()
        for loop in loops:
            loop()

    threading.Thread(target=run, name="loader", daemon=True).start()
    return loaded.result()


def start_device_thread(loop: Callable[[], None], name: str) -> None:
    select = select_device.get()

    def run() -> None:
        threading.current_thread().name = name
        select()
        loop()

    if (loops := _next_loop.get()) == []:
        loops.append(run)
    else:
        threading.Thread(target=run, daemon=True).start()
