"""POST /v1/chat/completions: its body, as a request that a worker takes."""

import asyncio
import base64
from functools import partial
from typing import Any

from litestar import post
from litestar.openapi import ResponseSpec
from litestar.types import ASGIApp
from pydantic import ConfigDict, Field

from omnibus.errors import invalid_field, unsupported_field
from omnibus.formats import AudioFormat, format_named
from omnibus.protocol.kinds import CHAT
from omnibus.protocol.requests.base import Request
from omnibus.protocol.requests.chat import ChatRequest, SpeakingFields, ThinkingFields
from omnibus.protocol.requests.decoders import ImageDecodingFields
from omnibus.transcripts import MAX_FILE_BYTES
from omnibus_gateway.dispatch.calls import AudioCall
from omnibus_gateway.dispatch.catalog import Catalog
from omnibus_gateway.dispatch.media import inline_file
from omnibus_gateway.dispatch.speech_plan import OPENAI_PCM_RATE, OPENAI_VOICES, Speaker
from omnibus_gateway.errors import ERROR_RESPONSES
from omnibus_gateway.responses.audio import rate_for
from omnibus_gateway.responses.chat import send_chunks, send_completion, transcript_of
from omnibus_gateway.responses.reply import replying

MAX_BODY_BYTES = 36 * 1024 * 1024  # 25 MiB of recordings, in base64
_COMPLETION = ResponseSpec(
    dict[str, Any], description="The answer, whole or as chunks", generate_examples=False
)


class _StreamOptions(Request):
    include_usage: bool = False


class ChatBody(ThinkingFields, SpeakingFields, ImageDecodingFields):
    model_config = ConfigDict(extra="allow")

    messages: list[dict[str, Any]] = Field(min_length=1, description="OpenAI's, with text, audio and images.")
    model: str = Field(default="", description="Absent, or one of OpenAI's names: the default chat model.")
    stream: bool = False
    stream_options: _StreamOptions = _StreamOptions()


@post(
    "/v1/chat/completions",
    status_code=200,
    request_max_body_size=MAX_BODY_BYTES,
    summary="Answer a chat, in text, speech and pictures",
    responses={200: _COMPLETION, **ERROR_RESPONSES},
)
async def create_chat_completion(data: ChatBody, catalog: Catalog, speaker: Speaker) -> ASGIApp:
    uris = await asyncio.to_thread(_uris_in, data.messages)
    files = await speaker.media.fetched(uris, "messages", MAX_FILE_BYTES)
    request = await asyncio.to_thread(_request_of, data, files)
    model = await catalog.model(CHAT, data.model)
    as_openai = data.stream and request.audio.voice is not None
    audio_format = _format_for(request, as_openai)
    if voice := request.chosen_voice:
        card = voice.lower() in OPENAI_VOICES and await catalog.card(CHAT, model)
        is_openai = bool(card and await speaker.is_openai_voice(voice, card.capabilities.get("tts", model)))
        request.audio.voice = speaker.aliased(voice, is_openai) or "default"
    call = AudioCall(CHAT, data.model, model, request, audio_format)
    if data.stream:
        return replying(partial(send_chunks, speaker, call, as_openai, data.stream_options.include_usage))
    return replying(partial(send_completion, speaker, call))


def _uris_in(messages: list[dict[str, Any]]) -> list[str]:
    contents = (content for message in messages if isinstance(content := message.get("content"), list))
    return [uri for content in contents for part in content if (uri := _uri_of(part))]


def _uri_of(part: Any) -> str:
    match part:
        case {"type": "audio_url" | "image_url" as kind}:
            match part.get(kind):
                case {"url": str(uri)} | str(uri):
                    return uri
    return ""


def _request_of(body: ChatBody, files: dict[str, bytes]) -> ChatRequest:
    """`files` are those that were named by URL."""
    fields = body.model_dump(exclude={"model", "stream", "stream_options", "messages"}, exclude_unset=True)
    return ChatRequest.parse(
        fields
        | {"messages": [_message(each, files) for each in body.messages], "dtype": "int16", "codes": False}
    )


def _message(message: dict[str, Any], files: dict[str, bytes]) -> dict[str, Any]:
    match message:
        case {"content": list(parts)}:
            return message | {"content": [_part(part, files) for part in parts]}
        case {"audio": {"id": str(audio_id)}} if not message.get("content"):
            return message | {"content": transcript_of(audio_id)}
    return message


def _part(part: Any, files: dict[str, bytes]) -> Any:
    uri = _uri_of(part)
    match part:
        case {"type": "input_audio", "input_audio": {"data": str(data)}}:
            audio = inline_file(data, "messages") if data.startswith("data:") else _from_base64(data)
        case {"type": "audio_url"}:
            audio = files.get(uri) or inline_file(uri, "messages")
        case {"type": "image_url"} if not _is_video(uri):
            picture = files.get(uri) or inline_file(uri, "messages", "image/png")
            return {"type": "input_image", "input_image": {"data": picture}}
        case {"type": "image_url" | "video_url" | "input_video" | "file"}:
            raise unsupported_field(
                "messages", "No model takes video or files. Send text, audio or a picture."
            )
        case _:
            return part
    return {"type": "input_audio", "input_audio": {"data": audio}}


def _is_video(uri: str) -> bool:
    return uri.startswith("data:video/")


def _from_base64(data: str) -> bytes:
    try:
        return base64.b64decode(data)
    except ValueError:
        raise invalid_field("messages", "`input_audio.data` must be a recording in base64.") from None


def _format_for(request: ChatRequest, as_openai: bool) -> AudioFormat:
    """Also sets the request's rate. OpenAI's streams, and its pcm16, are bare samples at a fixed one."""
    name = request.audio.format.lower()
    if as_openai and name not in ("pcm16", "pcm", "wav"):
        raise unsupported_field(
            "audio.format", "With `audio.voice`, a stream is bare PCM. Set this to pcm16."
        )
    if as_openai or name == "pcm16":
        name, request.sample_rate = "pcm", request.sample_rate or OPENAI_PCM_RATE
    audio_format = format_named(name, "audio.format")
    request.sample_rate = rate_for(audio_format, request.sample_rate)
    return audio_format
