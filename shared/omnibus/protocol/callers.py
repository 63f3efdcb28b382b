"""A caller is whoever a worker shares its time between: an API key, or else a connection."""

from contextvars import ContextVar

# The gateway and the workers set this, and the client forwards it with every call that they make. It has the
# form of a request id, and is never a key itself.
caller: ContextVar[str | None] = ContextVar("caller", default=None)
