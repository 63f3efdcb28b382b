"""A request id names a request in the log of every process that works on it."""

import secrets
from contextvars import ContextVar

PATTERN = r"^[A-Za-z0-9_.:-]{1,64}$"

# The gateway and the workers set this, and the client forwards it with every call that they make.
request_id: ContextVar[str | None] = ContextVar("request_id", default=None)


def new_request_id() -> str:
    return f"req_{secrets.token_hex(12)}"
