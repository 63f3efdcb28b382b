"""Keeps a process's heap cheap to build while it starts, and small afterwards."""

import ctypes
import gc
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from omnibus_deploy import huge_pages


@contextmanager
def importing() -> Iterator[None]:
    """Keep the collector away from the libraries' objects, which are many and seldom garbage."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def settle() -> None:
    """Give back what loading a model has left behind."""
    gc.collect()
    gc.freeze()  # A later collection over all these objects would pause every stream.
    # glibc keeps freed memory that lies between blocks in use, and loading frees a copy of the weights.
    if malloc_trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        malloc_trim(0)
    # This takes half a second of a core, which the stack's other workers need until they are up.
    timer = threading.Timer(3, huge_pages.collapse)
    timer.daemon = True
    timer.start()
