"""Serves POST /v1/chat/completions."""

import asyncio
from functools import partial
from typing import Any

from litestar import post
from litestar.openapi import ResponseSpec
from litestar.types import ASGIApp
from pydantic import BaseModel, ConfigDict, Field, field_validator

from omnibus.errors import invalid_field, unsupported_field
from omnibus.formats import AudioFormat, get_audio_format
from omnibus.protocol.json_values import MAX_TEXT_BYTES, text_size, too_much_text
from omnibus.protocol.kinds import CHAT, IMAGE
from omnibus.protocol.requests.base import Request
from omnibus.protocol.requests.chat import ChatRequest, GenerationFields, SpeechOutputFields
from omnibus.protocol.requests.decoders import ImageDecodingFields
from omnibus.transcripts import MAX_FILE_BYTES
from omnibus_gateway.dispatch.calls import WorkerCall, choose_sample_rate
from omnibus_gateway.dispatch.catalog import Catalog
from omnibus_gateway.dispatch.image_chat import build_image_request, find_image_model
from omnibus_gateway.dispatch.media import decode_base64, decode_data_uri
from omnibus_gateway.dispatch.speech_plan import OPENAI_PCM_RATE, OPENAI_VOICES, SpeechDispatcher
from omnibus_gateway.errors import ERROR_RESPONSES
from omnibus_gateway.responses.chat import SpeechDelivery, decode_audio_id, send_chunks, send_completion
from omnibus_gateway.responses.reply import reply_with

MAX_BODY_BYTES = 36 * 1024 * 1024  # This holds 25 MiB of audio in base64.
# Relaying a frame for each token would take a tenth of a small CPU, and nobody reads a whole reply early.
_WHOLE_REPLY_INTERVAL = 16
_COMPLETION = ResponseSpec(
    dict[str, Any], description="The answer, whole or as chunks", generate_examples=False
)


class _StreamOptions(Request):
    include_usage: bool = False


class ChatBody(GenerationFields, SpeechOutputFields, ImageDecodingFields):
    model_config = ConfigDict(extra="allow")

    messages: list[dict[str, Any]] = Field(min_length=1, description="OpenAI's, with text, audio and images.")
    model: str = Field(default="", description="Absent, or one of OpenAI's names: the default chat model.")
    stream: bool = False
    stream_options: _StreamOptions = _StreamOptions()

    @field_validator("size")
    @classmethod
    def _check_size(cls, size: str) -> str:
        """The limit depends on the kind of model, so the worker's request checks it."""
        return size


@post(
    "/v1/chat/completions",
    status_code=200,
    request_max_body_size=MAX_BODY_BYTES,
    summary="Answer a chat, in text, speech and images",
    responses={200: _COMPLETION, **ERROR_RESPONSES},
)
async def create_chat_completion(data: ChatBody, catalog: Catalog, dispatcher: SpeechDispatcher) -> ASGIApp:
    return await complete_chat(data, catalog, dispatcher)


async def complete_chat(data: ChatBody, catalog: Catalog, dispatcher: SpeechDispatcher) -> ASGIApp:
    call: WorkerCall[BaseModel]
    fields = dict(data)
    if model := await find_image_model(catalog, data.model, fields):
        request = await asyncio.to_thread(build_image_request, data.messages, fields)
        call, speech = WorkerCall(IMAGE, data.model, model, request), SpeechDelivery()
    else:
        call, speech = await _plan_chat(data, catalog, dispatcher)
    if data.stream:
        return reply_with(partial(send_chunks, dispatcher, call, speech, data.stream_options.include_usage))
    return reply_with(partial(send_completion, dispatcher, call, speech))


async def _plan_chat(
    data: ChatBody, catalog: Catalog, dispatcher: SpeechDispatcher
) -> tuple[WorkerCall[ChatRequest], SpeechDelivery]:
    uris = await asyncio.to_thread(_media_uris, data.messages)
    files = await dispatcher.media.fetch(uris, "messages", MAX_FILE_BYTES)
    request = await asyncio.to_thread(_build_request, data, files)
    model = await catalog.resolve_model(CHAT, data.model)
    openai_stream = data.stream and request.audio.voice is not None
    audio_format = _choose_audio_format(request, openai_stream)
    if voice := request.chosen_voice:
        card = voice.lower() in OPENAI_VOICES and await catalog.find_card(CHAT, model)
        is_openai = bool(
            card and await dispatcher.is_openai_voice(voice, card.capabilities.get("tts", model))
        )
        request.audio.voice = dispatcher.resolve_voice(voice, is_openai) or "default"
    speech = SpeechDelivery(audio_format, openai_stream, request.wants("audio"))
    return WorkerCall(CHAT, data.model, model, request), speech


def _media_uris(messages: list[dict[str, Any]]) -> list[str]:
    contents = (content for message in messages if isinstance(content := message.get("content"), list))
    return [uri for content in contents for part in content if (uri := _part_uri(part))]


def _part_uri(part: Any) -> str:
    match part:
        case {"type": "audio_url" | "image_url" as kind}:
            match part.get(kind):
                case {"url": str(uri)} | str(uri):
                    return uri
    return ""


def _build_request(body: ChatBody, files: dict[str, bytes]) -> ChatRequest:
    """Convert the body to a worker's request. `files` holds the fetched media, by URL."""
    # Audio ids are slow to decode, so their size is checked first.
    if text_size([_audio_id(message) for message in body.messages]) > MAX_TEXT_BYTES:
        raise too_much_text("messages")
    fields = body.model_dump(exclude={"model", "stream", "stream_options", "messages"}, exclude_unset=True)
    return ChatRequest.parse(
        {"stream_interval": 1 if body.stream else _WHOLE_REPLY_INTERVAL}
        | fields
        | {
            "messages": [_convert_message(each, files) for each in body.messages],
            "dtype": "int16",
            "codes": False,
            "word_timestamps": False,
            "conversation_id": None,
        }
    )


def _convert_message(message: dict[str, Any], files: dict[str, bytes]) -> dict[str, Any]:
    match message:
        case {"content": list(parts)}:
            return message | {"content": [_convert_part(part, files) for part in parts]}
        case _ if (audio_id := _audio_id(message)) is not None:
            return message | {"content": decode_audio_id(audio_id)}
    return message


def _audio_id(message: dict[str, Any]) -> str | None:
    """Return the id that stands for the message's content, if there is one."""
    match message:
        case {"audio": {"id": str(audio_id)}} if not message.get("content"):
            return audio_id
    return None


def _convert_part(part: Any, files: dict[str, bytes]) -> Any:
    uri = _part_uri(part)
    match part:
        case {"type": "input_audio", "input_audio": {"data": str(data)}}:
            audio = decode_data_uri(data, "messages") if data.startswith("data:") else _decode_base64(data)
        case {"type": "audio_url"}:
            audio = files.get(uri) or decode_data_uri(uri, "messages")
        case {"type": "image_url"} if not _is_video(uri):
            image = files.get(uri) or decode_data_uri(uri, "messages", "image/png")
            return {"type": "input_image", "input_image": {"data": image}}
        case {"type": "image_url" | "video_url" | "input_video" | "file"}:
            raise unsupported_field(
                "messages", "No model takes video or files. Send text, audio or an image."
            )
        case _:
            return part
    return {"type": "input_audio", "input_audio": {"data": audio}}


def _is_video(uri: str) -> bool:
    return uri.startswith("data:video/")


def _decode_base64(data: str) -> bytes:
    try:
        return decode_base64(data)
    except ValueError:
        raise invalid_field("messages", "`input_audio.data` must be a recording in base64.") from None


def _choose_audio_format(request: ChatRequest, openai_stream: bool) -> AudioFormat:
    """Choose the format, and set the request's sample rate. OpenAI's streams and pcm16 are 24 kHz PCM."""
    name = request.audio.format.lower()
    if openai_stream and name not in ("pcm16", "pcm", "wav"):
        raise unsupported_field(
            "audio.format", "With `audio.voice`, a stream is bare PCM. Set this to pcm16."
        )
    if openai_stream or name == "pcm16":
        name, request.sample_rate = "pcm", request.sample_rate or OPENAI_PCM_RATE
    audio_format = get_audio_format(name, "audio.format")
    request.sample_rate = choose_sample_rate(audio_format, request.sample_rate)
    return audio_format
