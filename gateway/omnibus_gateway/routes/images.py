"""Serves POST /v1/images/generations. The reply has both OpenAI's fields and vLLM-Omni's."""

import asyncio
import base64
import io
import json
import time
import zipfile
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal

from litestar import post
from litestar.openapi import ResponseSpec
from litestar.types import ASGIApp
from pydantic import Field

from omnibus import End, Frame, Image, ImageRequest, OmnibusError
from omnibus.errors import invalid_field
from omnibus.images import IMAGE_FORMATS, encode_image, get_image_format
from omnibus.protocol.kinds import IMAGE
from omnibus.protocol.requests.base import Name
from omnibus.transport.stream import report_progress
from omnibus_gateway.dispatch.calls import WorkerCall, Workers
from omnibus_gateway.dispatch.catalog import Catalog
from omnibus_gateway.errors import ERROR_RESPONSES, error_detail
from omnibus_gateway.responses.reply import EVENT_STREAM, Reply, encode_event, reply_with

_IMAGES_RESPONSE = ResponseSpec(
    dict[str, Any], description="The images: in base64, as a file, or as events", generate_examples=False
)


class ImageBody(ImageRequest):
    model: str = Field(default="", description="Absent, or one of OpenAI's names: the default image model.")
    response_format: Literal["b64_json", "url", "file"] = Field(
        default="b64_json", description="`url` gives base64 too. `file`: an attachment, a zip for several."
    )
    output_format: Name = Field(default="png", json_schema_extra={"enum": [*IMAGE_FORMATS]})
    output_compression: int = Field(default=100, ge=0, le=100, description="The quality of jpeg and webp.")
    stream: bool = Field(default=False, description="Server-sent events: one for each finished image.")
    progress: bool = Field(default=False, description="With `stream`: an event for each step, too.")


@dataclass
class _ImageResult:
    format: str
    files: list[bytes] = field(default_factory=list)
    size: str = ""
    end: End = field(default_factory=End)

    @property
    def usage(self) -> dict[str, Any]:
        tokens = self.end.usage.input_tokens or 0
        details = {"text_tokens": tokens, "image_tokens": 0}
        return {
            "input_tokens": tokens,
            "output_tokens": 0,
            "total_tokens": tokens,
            "input_tokens_details": details,
        }


@post(
    "/v1/images/generations",
    status_code=200,
    summary="Make images from a prompt",
    responses={200: _IMAGES_RESPONSE, **ERROR_RESPONSES},
)
async def create_images(data: ImageBody, catalog: Catalog, workers: Workers) -> ASGIApp:
    image_format = get_image_format(data.output_format)
    if data.stream and data.response_format == "file":
        raise invalid_field("stream", "A file is not streamed. Leave out this or response_format.")
    if data.progress and not data.stream:
        raise invalid_field("progress", "Progress comes as events. Set `stream` too.")
    request = ImageRequest.model_validate(data.model_dump())
    call = WorkerCall(IMAGE, data.model, await catalog.resolve_model(IMAGE, data.model), request)

    async def respond(reply: Reply) -> None:
        collect = partial(_collect, image_format, data.output_compression)
        if data.progress:
            return await _send_with_progress(workers, call, collect, reply)
        images = await workers.collect_response(call, collect)
        format_body = (
            _format_events
            if data.stream
            else _format_file
            if data.response_format == "file"
            else _format_json
        )
        await reply.send_body(*await asyncio.to_thread(format_body, images))

    return reply_with(respond)


async def _send_with_progress(
    workers: Workers,
    call: WorkerCall[ImageRequest],
    collect: Callable[[AsyncIterator[Frame]], Awaitable[_ImageResult]],
    reply: Reply,
) -> None:
    async def send(events: bytes) -> None:
        if not reply.started:
            await reply.start(EVENT_STREAM)
        await reply.write(events)

    try:
        async with workers.open_stream(call) as frames:
            images = await collect(
                report_progress(
                    frames,
                    lambda progress: send(encode_event("progress", step=progress.step, total=progress.total)),
                )
            )
    except OmnibusError as error:
        if reply.started:
            await reply.send_event("error", error=error_detail(error, error.status).model_dump())
        raise
    await send((await asyncio.to_thread(_format_events, images))[1])


async def _collect(image_format: str, quality: int, frames: AsyncIterator[Frame]) -> _ImageResult:
    images = _ImageResult(image_format)
    async for frame in frames:
        if isinstance(frame, Image):
            images.files.append(await asyncio.to_thread(encode_image, frame.pixels, image_format, quality))
            images.size = f"{frame.pixels.shape[1]}x{frame.pixels.shape[0]}"
        elif isinstance(frame, End):
            images.end = frame
    return images


def _format_json(images: _ImageResult) -> tuple[dict[str, str], bytes]:
    revised_prompt = (images.end.result or {}).get("revised_prompt")
    body = {
        "created": int(time.time()),
        "data": [
            {"b64_json": text, "url": None, "revised_prompt": revised_prompt}
            for text in _encode_base64(images)
        ],
        "output_format": images.format,
        "size": images.size,
        "usage": images.usage,
    }
    return {"Content-Type": "application/json"}, json.dumps(body).encode()


def _format_events(images: _ImageResult) -> tuple[dict[str, str], bytes]:
    fields = {"created_at": int(time.time()), "size": images.size, "output_format": images.format}
    fields |= {"quality": "auto", "background": "opaque", "usage": images.usage}
    events = (
        encode_event("image_generation.completed", b64_json=text, **fields) for text in _encode_base64(images)
    )
    return EVENT_STREAM, b"".join(events)


def _format_file(images: _ImageResult) -> tuple[dict[str, str], bytes]:
    media_type, name, content = f"image/{images.format}", f"image.{images.format}", images.files[0]
    if len(images.files) > 1:
        with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
            for number, file in enumerate(images.files, 1):
                archive.writestr(f"image-{number}.{images.format}", file)
        media_type, name, content = "application/zip", "images.zip", buffer.getvalue()
    return {"Content-Type": media_type, "Content-Disposition": f'attachment; filename="{name}"'}, content


def _encode_base64(images: _ImageResult) -> Iterator[str]:
    return (base64.b64encode(file).decode() for file in images.files)
