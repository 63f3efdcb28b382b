"""Serves POST /v1/audio/transcriptions and /v1/audio/translations."""

import asyncio
import secrets
import time
from functools import partial
from typing import Any, Literal

from litestar import Request, post
from litestar.openapi import ResponseSpec
from litestar.types import ASGIApp
from pydantic import Field

from omnibus import OmnibusError, Text
from omnibus.errors import invalid_field, unsupported_field, validate_fields
from omnibus.g711 import add_g711_header
from omnibus.protocol.kinds import TRANSCRIPTION
from omnibus.subtitles import SUBTITLE_FORMATS
from omnibus.transcripts import (
    MAX_FILE_BYTES,
    MEDIA_TYPES,
    TIMED_FORMATS,
    Transcript,
    TranscriptionFields,
    TranscriptionRequest,
    subtitle_granularities,
)
from omnibus_gateway.dispatch.calls import WorkerCall, Workers
from omnibus_gateway.dispatch.catalog import Catalog
from omnibus_gateway.errors import ERROR_RESPONSES
from omnibus_gateway.responses.forms import parse_form_parts, read_body
from omnibus_gateway.responses.reply import Reply, reply_with

_LIST_FIELDS = ("timestamp_granularities", "include", "keywords", "languages")


class TranscriptionForm(TranscriptionFields):
    model: str = Field(default="", description="Absent, or one of OpenAI's names: the default transcriber.")
    response_format: Literal["json", "text", "srt", "vtt", "verbose_json"] = "json"
    stream: bool = Field(default=False, description="Server-sent events, for `json` and `text`.")
    include: list[str] = Field(default=[], description="`subtitles` adds times and subtitles to a stream.")
    keywords: list[str] = Field(default=[], description="These are added to `prompt`.")
    languages: list[str] = Field(default=[], description="A single one is taken as `language`.")


_upload_route = partial(
    post,
    status_code=200,
    request_max_body_size=MAX_FILE_BYTES + 1024 * 1024,
    responses={
        200: ResponseSpec(dict[str, Any], description="The transcript", generate_examples=False),
        **ERROR_RESPONSES,
    },
)


@_upload_route("/v1/audio/transcriptions", summary="Write down what a recording says")
async def create_transcription(
    request: Request[Any, Any, Any], catalog: Catalog, workers: Workers
) -> ASGIApp:
    return await _transcribe("transcribe", request, catalog, workers)


@_upload_route("/v1/audio/translations", summary="Write down in English what a recording says")
async def create_translation(request: Request[Any, Any, Any], catalog: Catalog, workers: Workers) -> ASGIApp:
    return await _transcribe("translate", request, catalog, workers)


async def _transcribe(
    task: str, http_request: Request[Any, Any, Any], catalog: Catalog, workers: Workers
) -> ASGIApp:
    form = await asyncio.to_thread(
        _parse_form, http_request.headers.get("content-type", ""), await read_body(http_request)
    )
    model = await catalog.resolve_model(TRANSCRIPTION, form.model)
    granularities: list[str] = list(form.timestamp_granularities)
    with_subtitles = "subtitles" in form.include
    if with_subtitles or form.response_format in SUBTITLE_FORMATS:
        granularities = subtitle_granularities(await catalog.find_card(TRANSCRIPTION, model))
    request = validate_fields(
        TranscriptionRequest,
        form.model_dump()
        | {
            "task": task,
            "language": form.language or (form.languages[0] if len(form.languages) == 1 else None),
            "prompt": " ".join([form.prompt, ", ".join(form.keywords)]).strip(),
            "timestamp_granularities": granularities or ["segment"] * (form.response_format in TIMED_FORMATS),
        },
    )
    call = WorkerCall(TRANSCRIPTION, form.model, model, request)

    async def send_whole(reply: Reply) -> None:
        transcript = await workers.collect_response(call, Transcript.of)
        body = await asyncio.to_thread(transcript.written_as, form.response_format, request)
        await reply.send_body({"Content-Type": MEDIA_TYPES[form.response_format]}, body.encode())

    return reply_with(partial(_send_events, workers, call, with_subtitles) if form.stream else send_whole)


def _parse_form(content_type: str, body: bytes) -> TranscriptionForm:
    fields: dict[str, Any] = {}
    for name, value, filename, part_type in parse_form_parts(content_type, body):
        name = name.removesuffix("[]")
        if name == "file":
            if len(value) > MAX_FILE_BYTES:
                problem = "file: The file is over 25 MiB. Send it as mp3 or opus, or in parts."
                raise OmnibusError("too_large", problem, "file")
            fields[name] = add_g711_header(value, filename, part_type)
        elif value and name in _LIST_FIELDS:
            fields.setdefault(name, []).append(value.decode(errors="replace"))
        elif value:  # A web form sends its empty fields too.
            fields[name] = value.decode(errors="replace")
    form = validate_fields(TranscriptionForm, fields)
    if set(form.include) - {"subtitles"}:
        raise unsupported_field("include", "Only `subtitles` can be included. Leave the others out.")
    if form.include and not form.stream:
        raise invalid_field("include", "This is for a stream. Set `stream`, or response_format srt or vtt.")
    if "word" in form.timestamp_granularities and form.response_format != "verbose_json":
        raise invalid_field("timestamp_granularities", "Times of words need response_format verbose_json.")
    if form.stream and form.response_format in TIMED_FORMATS:
        raise unsupported_field("stream", "Only json and text are streamed. Leave this out.")
    return form


async def _send_events(
    workers: Workers, call: WorkerCall[TranscriptionRequest], with_subtitles: bool, reply: Reply
) -> None:
    """Stream the transcript. Each event has both OpenAI's keys and vLLM's."""
    chunk: dict[str, Any] = {"id": f"transcribe-{secrets.token_hex(12)}", "object": "transcription.chunk"}
    chunk |= {"created": int(time.time()), "model": call.model}
    transcript = Transcript()
    async with reply.open_data_stream() as send, workers.open_stream(call) as frames:
        async for frame in frames:
            transcript.add(frame)
            if isinstance(frame, Text):
                choice: dict[str, Any] = {"delta": {"content": frame.text}, "finish_reason": None}
                delta = chunk | {"type": "transcript.text.delta", "delta": frame.text, "choices": [choice]}
                await send(delta | ({"segments": frame.segments or []} if with_subtitles else {}))
        if with_subtitles:
            chunk["subtitles"] = {
                name: await asyncio.to_thread(transcript.written_as, name, call.request)
                for name in SUBTITLE_FORMATS
            }
        choice = {"delta": {"content": ""}, "finish_reason": "stop"}
        await send(chunk | {"type": "transcript.text.done", "text": transcript.text, "choices": [choice]})
