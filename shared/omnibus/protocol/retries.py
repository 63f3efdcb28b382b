"""A request may be what killed its worker, so it is given to only one more."""

from contextvars import ContextVar

# This is set while a request that has lost a worker runs again, and holds for every call that it makes.
is_retry: ContextVar[bool] = ContextVar("is_retry", default=False)
