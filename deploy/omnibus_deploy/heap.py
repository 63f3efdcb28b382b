"""Keeps a worker's heap cheap to build while its model loads, and small afterwards."""

import ctypes
import gc
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from omnibus_deploy import huge_pages


@contextmanager
def loading() -> Iterator[None]:
    """Collect garbage once, at the end. Until then, each pass would visit the libraries' objects in vain."""
    gc.disable()
    try:
        yield
    finally:
        gc.enable()
    gc.collect()
    gc.freeze()  # A later collection over all these objects would pause every stream for 0.3 s.
    # glibc keeps freed memory that lies between blocks in use, and loading frees a copy of the weights.
    if malloc_trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        malloc_trim(0)
    threading.Thread(target=huge_pages.collapse, daemon=True).start()
