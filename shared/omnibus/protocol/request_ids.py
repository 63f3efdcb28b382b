"""One id for a request, in the logs of every part that works on it."""

import secrets
from contextvars import ContextVar

PATTERN = r"^[A-Za-z0-9_.:-]{1,64}$"

# The gateway and the workers set it, and the client sends it on with every call made meanwhile.
request_id: ContextVar[str | None] = ContextVar("request_id", default=None)


def new_request_id() -> str:
    return f"req_{secrets.token_hex(12)}"
