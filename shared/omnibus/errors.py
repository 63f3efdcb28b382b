"""Defines the errors that the wire protocol and the HTTP API share."""

from collections.abc import Iterable
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

HTTP_STATUS = {
    "invalid_request": 400,
    "unknown_voice": 400,
    "unsupported": 400,
    "window_required": 400,
    "invalid_api_key": 401,
    "forbidden": 403,
    "model_not_found": 404,
    "voice_not_found": 404,
    "caller_stalled": 408,
    "too_large": 413,
    "overloaded": 429,
    "cancelled": 499,
    "internal": 500,
    "worker_lost": 502,
    "worker_lost_twice": 502,
    "no_worker": 503,
    "broker_unavailable": 503,
}

_MAX_PROBLEM_CHARACTERS = 1000

SchemaT = TypeVar("SchemaT", bound=BaseModel)


class OmnibusError(Exception):
    """A request failed. `code` is a key of `HTTP_STATUS`, and `param` names the field at fault."""

    def __init__(self, code: str, message: str, param: str | None = None, stage: str | None = None) -> None:
        super().__init__(message)
        self.code = code
        self.message = message
        self.param = param
        self.stage = stage

    @property
    def status(self) -> int:
        return HTTP_STATUS.get(self.code, 500)


class SetupError(Exception):
    """Something cannot start. The message is one line that says how to fix it."""


def invalid_field(param: str, problem: str) -> OmnibusError:
    # Both may quote a caller's key or value, of any length and with half of a surrogate pair.
    param, problem = (
        text[:_MAX_PROBLEM_CHARACTERS].encode(errors="replace").decode() for text in (param, problem)
    )
    return OmnibusError("invalid_request", f"{param}: {problem.removeprefix('Value error, ')}", param)


def unsupported_field(param: str, problem: str) -> OmnibusError:
    return OmnibusError("unsupported", f"{param}: {problem}", param)


def validate_fields(schema: type[SchemaT], fields: Any) -> SchemaT:
    """Build a model, or raise the `invalid_request` that names its first bad field."""
    try:
        return schema.model_validate(fields)
    except ValidationError as error:
        first = error.errors()[0]
        # The other parts of a location are list indices, or the union member that was tried.
        path = [key for key in first["loc"] if isinstance(key, str) and key.isidentifier() and key != "str"]
        # Pydantic's own words for this one would name a class of ours.
        problem = "Input should be an object" if first["type"] == "model_type" else first["msg"]
        raise invalid_field(".".join(path) or "request", problem) from None


def quote_text(text: str, limit: int = 80) -> str:
    """Quote a caller's text for an error message, truncated and on one line."""
    return repr(text if len(text) <= limit else text[:limit] + "...")


def format_list(names: Iterable[str], limit: int = 20) -> str:
    """Join the distinct names in sorted order, and count those beyond `limit`."""
    names = sorted(set(names))
    rest = f" and {len(names) - limit} more" if len(names) > limit else ""
    return ", ".join(names[:limit]) + rest
