"""Lets a call to a worker end its request's hold on the gateway's memory budget."""

from collections.abc import Callable
from contextvars import ContextVar

# The budget's middleware sets this. Once a request has started, its worker's limits bound such bodies.
release_body: ContextVar[Callable[[], None]] = ContextVar("release_body", default=lambda: None)
