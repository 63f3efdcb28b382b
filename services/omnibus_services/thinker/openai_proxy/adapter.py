"""Passes a chat on to another server, and its stream back as frames."""

import json
import logging
from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress
from typing import Any

import httpx2

from omnibus.errors import OmnibusError, SetupError, quote_text
from omnibus.protocol.frames import End, Text, Usage
from omnibus.protocol.requests.chat import CONSTRAINTS, ChatRequest, ThinkingFields
from omnibus_services.runtime.service import Frames
from omnibus_services.spec import ModelSpec
from omnibus_services.thinker.openai_proxy.files import Options, fetch
from omnibus_services.thinker.output_parser import THINK, OutputParser

# A busy server may queue a request for long, but one that says nothing for this long is gone.
_TIMEOUT = httpx2.Timeout(300, connect=5)
_CODES = {
    400: "invalid_request",
    413: "too_large",
    422: "invalid_request",
    429: "overloaded",
    503: "no_worker",
}

log = logging.getLogger(__name__)


class Forwarder:
    max_jobs = 64

    def __init__(self, url: str, headers: dict[str, str], model: str) -> None:
        self.capabilities: dict[str, Any] = {}
        self._model = model
        self._http = httpx2.AsyncClient(
            base_url=url, headers=headers, timeout=_TIMEOUT, limits=httpx2.Limits(max_connections=None)
        )

    async def answer(self, request: ChatRequest) -> Frames:
        # Only what the caller set, since not every server knows every field.
        body = request.model_dump(include={*ThinkingFields.model_fields, *CONSTRAINTS}, exclude_defaults=True)
        body |= {"model": self._model, "messages": [message.as_text() for message in request.messages]}
        return self._relay(body | {"stream": True, "stream_options": {"include_usage": True}})

    async def _relay(self, body: dict[str, Any]) -> Frames:
        calls: dict[int | str, dict[str, Any]] = {}
        finish_reason, usage = None, dict[str, Any]()
        reader = OutputParser((), [THINK], None, one_call=False)  # not every server takes the reasoning out
        async with aclosing(self._chunks(body)) as chunks:
            async for chunk in chunks:
                usage = chunk.get("usage") or usage
                for choice in chunk.get("choices") or ():
                    delta = choice.get("delta") or {}
                    finish_reason = choice.get("finish_reason") or finish_reason
                    for piece in delta.get("tool_calls") or ():
                        _add_piece(calls, piece)
                    frame = reader.read(delta.get("content") or "", last=bool(finish_reason))
                    frame.reasoning = (
                        delta.get("reasoning_content") or delta.get("reasoning") or frame.reasoning
                    )
                    if frame.text or frame.reasoning:
                        yield frame
        if finish_reason not in ("stop", "tool_calls", "length"):
            why = quote_text(str(finish_reason))
            raise OmnibusError(
                "internal", f"The model's server left its answer unfinished (finish_reason {why})."
            )
        if calls and finish_reason != "length":
            yield Text(text="", tool_calls=list(calls.values()))
        yield End(
            finish_reason="length" if finish_reason == "length" else "stop",
            usage=Usage(
                input_tokens=usage.get("prompt_tokens"),
                output_tokens=usage.get("completion_tokens"),
                cached_tokens=(usage.get("prompt_tokens_details") or {}).get("cached_tokens"),
            ),
        )

    async def _chunks(self, body: dict[str, Any]) -> AsyncGenerator[dict[str, Any], None]:
        try:
            async with self._http.stream("POST", "chat/completions", json=body) as response:
                if not response.is_success:
                    raise _refusal(response.status_code, await response.aread())
                async for event in httpx2.EventSource(response):
                    if event.data == "[DONE]":
                        return
                    chunk = json.loads(event.data)
                    if chunk.get("error"):
                        raise _refusal(500, event.data)
                    yield chunk
        except httpx2.TransportError as error:
            log.warning("The server at %s: %r", self._http.base_url.host, error)
            if isinstance(error, httpx2.ConnectError | httpx2.ConnectTimeout):
                raise OmnibusError("no_worker", "The model's server cannot be reached.") from None
            # Not `worker_lost`, at which each caller on the way would send the request again.
            raise OmnibusError(
                "internal", "The model's server stopped answering, or sent no stream."
            ) from None


def _add_piece(calls: dict[int | str, dict[str, Any]], piece: dict[str, Any]) -> None:
    empty = {"id": piece.get("id") or "", "type": "function", "function": {"name": "", "arguments": ""}}
    which = piece.get("index", piece.get("id") or next(reversed(calls), 0))  # some servers give no index
    function = calls.setdefault(which, empty)["function"]
    for key in function:
        function[key] += (piece.get("function") or {}).get(key) or ""


def _refusal(status: int, body: str | bytes) -> OmnibusError:
    """What is wrong with a request is told to its caller; what is wrong with the server, to the log."""
    error = None
    with suppress(ValueError, AttributeError):
        error = (said := json.loads(body)).get("error", said)
    error = error if isinstance(error, dict) else {"message": error}
    status = own if isinstance(own := error.get("code"), int) else status  # in a stream, it has no other
    code, param = _CODES.get(status, "internal"), error.get("param")
    if status in _CODES and isinstance(message := error.get("message"), str):
        return OmnibusError(code, message, param if isinstance(param, str) else None)
    log.warning("The server answered %d. Its words show with --log-level debug.", status)
    log.debug("It said: %r", body[:500])  # which may quote the request
    return OmnibusError(code, f"The model's server answered {status}. See the worker's log.")


def load(spec: ModelSpec) -> Forwarder:
    headers, model = fetch(spec), Options.model_validate(spec.options).model
    try:
        model = (
            model or httpx2.get(f"{spec.source.rstrip('/')}/models", headers=headers).json()["data"][0]["id"]
        )
    except (httpx2.HTTPError, httpx2.InvalidURL, ValueError, LookupError, TypeError):
        raise SetupError(
            f"{spec.name}: its server lists no model. Check that it runs and that the URL ends in /v1, "
            "or set `model`."
        ) from None
    return Forwarder(spec.source, headers, str(model))
