"""Serves the /v1/audio/voices routes. Each reply has both OpenAI's fields and vLLM-Omni's."""

import asyncio
import json
from typing import Any

from litestar import Request, delete, get, post

from omnibus.errors import invalid_field, unsupported_field, validate_fields
from omnibus.protocol.kinds import SPEECH
from omnibus.protocol.requests.voices import AddVoice
from omnibus_gateway.dispatch.calls import Workers
from omnibus_gateway.dispatch.catalog import Catalog
from omnibus_gateway.dispatch.speech_plan import SpeechDispatcher
from omnibus_gateway.errors import ERROR_RESPONSES
from omnibus_gateway.log_fields import note_model
from omnibus_gateway.responses.forms import parse_form_parts

MAX_BODY_BYTES = 11 * 1024 * 1024
_TEXT_FIELDS = ("name", "consent", "speaker_embedding", "ref_text", "speaker_description")


@get(
    "/v1/audio/voices",
    summary="List the built-in, precomputed and uploaded voices",
    responses=ERROR_RESPONSES,
)
async def list_voices(workers: Workers, catalog: Catalog, model: str | None = None) -> dict[str, Any]:
    note_model(model)
    return await workers.call_voices("list", model=model and await catalog.resolve_model(SPEECH, model))


@post(
    "/v1/audio/voices",
    status_code=200,
    request_max_body_size=MAX_BODY_BYTES,
    summary="Upload a voice: a sample, or an embedding as JSON text",
    responses=ERROR_RESPONSES,
)
async def upload_voice(request: Request[Any, Any, Any], dispatcher: SpeechDispatcher) -> dict[str, Any]:
    fields = await asyncio.to_thread(
        _parse_upload, request.headers.get("content-type", ""), await request.body()
    )
    voice = await dispatcher.call_voices("add", **validate_fields(AddVoice, fields).model_dump())
    dispatcher.uploads.remember(voice["name"], exists=True)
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
async def delete_voice(name: str, dispatcher: SpeechDispatcher) -> dict[str, Any]:
    await dispatcher.call_voices("remove", name=name)
    dispatcher.uploads.remember(name, exists=False)
    openai = {"id": name, "object": "audio.voice.deleted", "deleted": True}
    return {"success": True, "message": f"Deleted the voice {name!r}.", **openai}


def _parse_upload(content_type: str, body: bytes) -> dict[str, Any]:
    parts = {part.name: part.value for part in parse_form_parts(content_type, body)}
    if parts.get("type") == b"prompt":
        raise unsupported_field("type", "A voice cannot be made from a prompt. Send `audio_sample`.")
    if parts.get("speaker_embedding") and parts.get("audio_sample") == b"":
        del parts["audio_sample"]  # A web form sends its file field even if no file was chosen.
    fields: dict[str, Any] = {"audio_sample": parts.get("audio_sample")}
    for name in filter(parts.get, _TEXT_FIELDS):
        try:
            fields[name] = json.loads(parts[name]) if name == "speaker_embedding" else parts[name].decode()
        except (ValueError, RecursionError):
            expected = "a JSON list of numbers" if name == "speaker_embedding" else "text in UTF-8"
            raise invalid_field(name, f"This must be {expected}.") from None
    return fields
