"""Turns every failure into OpenAI's error body."""

import logging
from typing import Any

from litestar import Request, Response
from litestar.exceptions import HTTPException, ValidationException
from litestar.openapi import ResponseSpec
from pydantic import BaseModel

from omnibus.errors import OmnibusError, invalid_field
from omnibus_gateway.log_fields import note_error

log = logging.getLogger(__name__)


class ErrorDetail(BaseModel):
    message: str
    type: str
    param: str | None
    code: str


class ErrorBody(BaseModel):
    error: ErrorDetail


ERROR_RESPONSES = {
    status: ResponseSpec(ErrorBody, description=description, generate_examples=False)
    for status, description in {
        400: "A bad field, which `param` names",
        401: "No valid API key",
        404: "No such model",
        413: "The body is too large",
        429: "The worker and its queue are full, or the key is at its limit",
        500: "The model failed",
        502: "The worker was lost",
        503: "No worker, or no broker",
    }.items()
}


def error_detail(error: OmnibusError, status: int) -> ErrorDetail:
    """Describe an error for the client, and note it for the request's log line."""
    note_error(error)
    error_type = (
        "server_error" if status >= 500 else "rate_limit_error" if status == 429 else "invalid_request_error"
    )
    return ErrorDetail(message=error.message, type=error_type, param=error.param, code=error.code)


def error_response(request: Request[Any, Any, Any], exception: Exception) -> Response[ErrorBody]:
    error = _to_omnibus_error(request, exception)
    _drop_tracebacks(exception)
    status, headers = error.status, {}
    if isinstance(exception, HTTPException):
        status, headers = exception.status_code, dict(exception.headers or {})
    if status in (429, 503):
        headers["Retry-After"] = "1"
    elif error.code == "worker_lost_twice":
        headers["X-Should-Retry"] = "false"  # OpenAI's clients would otherwise send it twice more.
    elif status == 401:
        headers["WWW-Authenticate"] = "Bearer"
    return Response(ErrorBody(error=error_detail(error, status)), status_code=status, headers=headers)


def _drop_tracebacks(exception: BaseException | None) -> None:
    """Free the request now. Its frames may refer back to the exception, and a full collection is rare."""
    while exception:
        exception.__traceback__ = None
        exception = exception.__context__


def _to_omnibus_error(request: Request[Any, Any, Any], exception: Exception) -> OmnibusError:
    match exception:
        case OmnibusError():
            return exception
        case ValidationException(extra=[{"key": str(key), "message": str(problem)}, *_]) if key != "data":
            return invalid_field(key.partition(".")[0], problem)
        case HTTPException(status_code=400):
            return OmnibusError("invalid_request", "The body must be one JSON object.")
        case HTTPException(status_code=413):
            limit = request.route_handler.resolve_request_max_body_size() or 0
            size = f"{limit / 2**20:.3g} MiB" if limit >= 2**20 else f"{limit >> 10} KiB"
            return OmnibusError("too_large", f"The body may have at most {size}.")
        case HTTPException(status_code=status) if status < 500:
            return OmnibusError("invalid_request", f"{exception.detail}. The routes are listed at /docs.")
    log.error("A request failed.", exc_info=exception)
    return OmnibusError("internal", "The gateway failed on this request. See its log.")
