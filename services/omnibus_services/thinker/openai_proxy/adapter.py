"""Sends a chat to the upstream server, and relays its stream as frames."""

import asyncio
import io
import json
import logging
from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress
from typing import Any

import httpx2

from omnibus.errors import OmnibusError, SetupError, quote_text
from omnibus.protocol.frames import End, Text, Usage
from omnibus.protocol.requests.chat import CONSTRAINTS, ChatRequest, GenerationFields
from omnibus_services.runtime.service import Frames
from omnibus_services.spec import ModelSpec
from omnibus_services.thinker.openai_proxy.files import Options, fetch
from omnibus_services.thinker.output_parser import THINK_TAG, OutputParser

# A busy server may queue a request for a long time, but after this much silence it counts as gone.
_TIMEOUT = httpx2.Timeout(300, connect=5)
_JSON = {"Content-Type": "application/json"}
_ERROR_CODES = {
    400: "invalid_request",
    413: "too_large",
    422: "invalid_request",
    429: "overloaded",
    503: "no_worker",
}

log = logging.getLogger(__name__)


class OpenAIProxy:
    max_jobs = 64

    def __init__(self, url: str, headers: dict[str, str], model: str) -> None:
        self.capabilities: dict[str, Any] = {}
        self._model = model
        self._http = httpx2.AsyncClient(
            base_url=url, headers=headers, timeout=_TIMEOUT, limits=httpx2.Limits(max_connections=None)
        )

    async def answer(self, request: ChatRequest) -> Frames:
        return self._relay(await asyncio.to_thread(self._encode_body, request))

    def _encode_body(self, request: ChatRequest) -> bytes:
        # Send only the fields that the caller set, since not every server knows every field.
        body = request.model_dump(
            include={*GenerationFields.model_fields, *CONSTRAINTS}, exclude_defaults=True
        )
        body |= {
            "model": self._model,
            "messages": [message.to_text_message() for message in request.messages],
            "stream": True,
            "stream_options": {"include_usage": True},
        }
        # `dumps` would hold the GIL throughout, and the whole document twice.
        encoded = io.BytesIO()
        encoded.writelines(piece.encode() for piece in json.JSONEncoder().iterencode(body))
        return encoded.getvalue()

    async def _relay(self, body: bytes) -> Frames:
        calls: dict[int | str, dict[str, Any]] = {}
        finish_reason, usage = None, dict[str, Any]()
        # Some servers leave the reasoning in the text.
        parser = OutputParser((), [THINK_TAG], None, single_tool_call=False)
        async with aclosing(self._chunks(body)) as chunks:
            async for chunk in chunks:
                usage = chunk.get("usage") or usage
                for choice in chunk.get("choices") or ():
                    delta = choice.get("delta") or {}
                    finish_reason = choice.get("finish_reason") or finish_reason
                    for call_delta in delta.get("tool_calls") or ():
                        _merge_tool_call_delta(calls, call_delta)
                    frame = parser.feed(delta.get("content") or "", last=bool(finish_reason))
                    frame.reasoning = (
                        delta.get("reasoning_content") or delta.get("reasoning") or frame.reasoning
                    )
                    if frame.text or frame.reasoning:
                        yield frame
        if finish_reason not in ("stop", "tool_calls", "length"):
            reason = quote_text(str(finish_reason))
            raise OmnibusError(
                "internal", f"The model's server left its answer unfinished (finish_reason {reason})."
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

    async def _chunks(self, body: bytes) -> AsyncGenerator[dict[str, Any], None]:
        try:
            async with self._http.stream("POST", "chat/completions", content=body, headers=_JSON) as response:
                if not response.is_success:
                    raise _upstream_error(response.status_code, await response.aread())
                async for event in httpx2.EventSource(response):
                    if event.data == "[DONE]":
                        return
                    chunk = json.loads(event.data)
                    if chunk.get("error"):
                        raise _upstream_error(500, event.data)
                    yield chunk
        except httpx2.TransportError as error:
            log.warning("The server at %s: %r", self._http.base_url.host, error)
            if isinstance(error, httpx2.ConnectError | httpx2.ConnectTimeout):
                raise OmnibusError("no_worker", "The model's server cannot be reached.") from None
            # The code is not `worker_lost`, because each caller on the way would then retry the request.
            raise OmnibusError(
                "internal", "The model's server stopped answering, or sent no stream."
            ) from None


def _merge_tool_call_delta(calls: dict[int | str, dict[str, Any]], call_delta: dict[str, Any]) -> None:
    empty = {"id": call_delta.get("id") or "", "type": "function", "function": {"name": "", "arguments": ""}}
    # Some servers give no index.
    index = call_delta.get("index", call_delta.get("id") or next(reversed(calls), 0))
    function = calls.setdefault(index, empty)["function"]
    for key in function:
        function[key] += (call_delta.get("function") or {}).get(key) or ""


def _upstream_error(status: int, body: str | bytes) -> OmnibusError:
    """Convert an upstream error. The caller sees a fault of the request, and a server's fault is logged."""
    error = None
    with suppress(ValueError, AttributeError):
        error = (payload := json.loads(body)).get("error", payload)
    error = error if isinstance(error, dict) else {"message": error}
    # An error inside a stream has no HTTP status, only this code.
    status = error_status if isinstance(error_status := error.get("code"), int) else status
    code, param = _ERROR_CODES.get(status, "internal"), error.get("param")
    if status in _ERROR_CODES and isinstance(message := error.get("message"), str):
        return OmnibusError(code, message, param if isinstance(param, str) else None)
    log.warning("The server answered %d. Its words show with --log-level debug.", status)
    log.debug("It said: %r", body[:500])  # The body may quote the request.
    return OmnibusError(code, f"The model's server answered {status}. See the worker's log.")


def load(spec: ModelSpec) -> OpenAIProxy:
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
    return OpenAIProxy(spec.source, headers, str(model))
