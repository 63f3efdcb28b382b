"""/v1/audio/voices: vLLM-Omni's and OpenAI's replies in one body."""

import asyncio
import io
import json
from typing import Any
from urllib.parse import parse_qsl

import multipart
from litestar import Request, delete, get, post
from litestar.openapi.spec import OpenAPIMediaType, OpenAPIType, Operation, RequestBody, Schema

from omnibus import Client, OmnibusError
from omnibus.errors import invalid_field, unsupported_field, validated
from omnibus.kinds import SPEECH
from omnibus.voices import AddVoice
from omnibus_gateway.catalog import Catalog
from omnibus_gateway.errors import ERROR_RESPONSES

MAX_BODY_BYTES = 11 * 1024 * 1024
_TEXT_FIELDS = ("name", "consent", "speaker_embedding", "ref_text", "speaker_description")


class _UploadOperation(Operation):
    def __init__(self, **fields: Any) -> None:
        properties: dict[str, Any] = {name: Schema(type=OpenAPIType.STRING) for name in _TEXT_FIELDS}
        properties["audio_sample"] = Schema(type=OpenAPIType.STRING, content_media_type="audio/*")
        form = Schema(type=OpenAPIType.OBJECT, properties=properties, required=["name", "consent"])
        super().__init__(**fields)
        self.request_body = RequestBody({"multipart/form-data": OpenAPIMediaType(schema=form)}, required=True)


@get(
    "/v1/audio/voices",
    summary="List the built-in, precomputed and uploaded voices",
    responses=ERROR_RESPONSES,
)
async def list_voices(client: Client, catalog: Catalog, model: str | None = None) -> dict[str, Any]:
    return await client.voices("list", model=model and await catalog.model(SPEECH, model))


@post(
    "/v1/audio/voices",
    status_code=200,
    request_max_body_size=MAX_BODY_BYTES,
    summary="Upload a voice: a sample, or an embedding as JSON text",
    operation_class=_UploadOperation,
    responses=ERROR_RESPONSES,
)
async def upload_voice(request: Request[Any, Any, Any], client: Client) -> dict[str, Any]:
    fields = await asyncio.to_thread(
        _upload_fields, request.headers.get("content-type", ""), await request.body()
    )
    voice = await client.voices("add", **validated(AddVoice, fields).model_dump())
    openai = {"id": voice["name"], "object": "audio.voice", "type": "audio_sample"}
    return {
        "success": True,
        "voice": voice,
        "name": voice["name"],
        "created_at": voice["created_at"],
        **openai,
    }


@delete(
    "/v1/audio/voices/{name:str}",
    status_code=200,
    summary="Delete an uploaded voice",
    responses=ERROR_RESPONSES,
)
async def delete_voice(name: str, client: Client) -> dict[str, Any]:
    await client.voices("remove", name=name)
    openai = {"id": name, "object": "audio.voice.deleted", "deleted": True}
    return {"success": True, "message": f"Deleted the voice {name!r}.", **openai}


def _upload_fields(content_type: str, body: bytes) -> dict[str, Any]:
    parts = _form(content_type, body)
    if parts.get("type") == b"prompt":
        raise unsupported_field("type", "A voice cannot be made from a prompt. Send `audio_sample`.")
    fields: dict[str, Any] = {"audio_sample": parts.get("audio_sample")}
    for name in filter(parts.get, _TEXT_FIELDS):
        try:
            fields[name] = json.loads(parts[name]) if name == "speaker_embedding" else parts[name].decode()
        except (ValueError, RecursionError):
            expected = "a JSON list of numbers" if name == "speaker_embedding" else "text in UTF-8"
            raise invalid_field(name, f"This must be {expected}.") from None
    return fields


def _form(content_type: str, body: bytes) -> dict[str, bytes]:
    """Every part as bytes. Litestar would take a recording without a file name for text."""
    kind, options = multipart.parse_options_header(content_type)
    try:
        if kind == "application/x-www-form-urlencoded":
            return {name: value.encode() for name, value in parse_qsl(body.decode(), max_num_fields=100)}
        limits = {"spool_limit": MAX_BODY_BYTES, "memory_limit": MAX_BODY_BYTES}
        return {
            part.name: part.raw
            for part in multipart.MultipartParser(io.BytesIO(body), options["boundary"], **limits)
        }
    except (KeyError, ValueError):
        raise OmnibusError("invalid_request", "The body must be multipart/form-data.") from None
