"""Serves POST /dev/captioned_speech, as Kokoro-FastAPI does: audio and word times together, in JSON."""

import base64
import json
from functools import partial
from typing import Any

from litestar import post
from litestar.openapi import ResponseSpec
from litestar.types import ASGIApp
from pydantic import Field

from omnibus.errors import unsupported_field
from omnibus.protocol.requests.base import Request
from omnibus_gateway.dispatch.catalog import Catalog
from omnibus_gateway.dispatch.speech_plan import SpeechDispatcher, SpeechParams, SpeechPlan
from omnibus_gateway.errors import ERROR_RESPONSES
from omnibus_gateway.responses.audio import check_not_truncated, signal_headers, write_json_with_audio
from omnibus_gateway.responses.reply import UNBUFFERED, Reply, reply_with
from omnibus_gateway.routes.speech import MAX_BODY_BYTES

_JSON = {"Content-Type": "application/json"}
_LANGUAGES = {"a": "en-US", "b": "en-GB", "e": "es", "f": "fr", "h": "hi", "i": "it", "j": "ja"}
_LANGUAGES |= {"p": "pt-BR", "z": "zh"}
_RESPONSE = ResponseSpec(
    dict[str, Any],
    description="The audio and its words; streamed, one object a line",
    generate_examples=False,
)


class _NormalizationOptions(Request):
    normalize: bool = True


class CaptionedBody(SpeechParams):
    model: str = Field(default="", description="Absent, or not served: the model that has the voice.")
    stream: bool = Field(default=True, description="Send one object a line, as the audio is made.")
    return_timestamps: bool = Field(default=True, description="False leaves `timestamps` empty.")
    lang_code: str | None = Field(default=None, max_length=64, description="A letter, or as `language`.")
    normalization_options: _NormalizationOptions = Field(default_factory=_NormalizationOptions)
    return_download_link: bool = Field(default=False, description="This is not served.")


@post(
    "/dev/captioned_speech",
    status_code=200,
    request_max_body_size=MAX_BODY_BYTES,
    summary="Speak a text, and say when each word is spoken",
    responses={200: _RESPONSE, **ERROR_RESPONSES},
)
async def create_captioned_speech(
    data: CaptionedBody, dispatcher: SpeechDispatcher, catalog: Catalog
) -> ASGIApp:
    if data.return_download_link:
        raise unsupported_field("return_download_link", "The gateway keeps no files. Save the reply's audio.")
    # This route's clients send their own server's model name, which that server does not read.
    if data.model and not await catalog.knows_name(data.model):
        data.model = ""
    data.word_timestamps |= data.return_timestamps
    data.normalize &= data.normalization_options.normalize
    if data.lang_code:
        data.language = _LANGUAGES.get(data.lang_code.lower(), data.lang_code)
    plan = await dispatcher.plan(data, openai_style=True)
    return reply_with(partial(_send_lines if data.stream else _send_object, dispatcher, plan))


async def _send_object(dispatcher: SpeechDispatcher, plan: SpeechPlan, reply: Reply) -> None:
    async with dispatcher.record_audio(plan) as recording:
        finish = {"X-Finish-Reason": recording.end.finish_reason}
        await reply.start(_JSON | signal_headers(recording.signal) | finish)
        await write_json_with_audio(reply, _caption(plan, recording.words), "audio", recording)


async def _send_lines(dispatcher: SpeechDispatcher, plan: SpeechPlan, reply: Reply) -> None:
    """Clients decode each line's audio by itself, and append it to one file."""

    async def send_line(chunk: bytes) -> None:
        line = {"audio": base64.b64encode(chunk).decode(), **_caption(plan, encoding.take_words())}
        await reply.write(f"{json.dumps(line)}\n".encode())

    async with dispatcher.stream_audio(plan) as encoding:
        await reply.start(_JSON | signal_headers(encoding.encoder.signal) | UNBUFFERED)
        async for chunk in encoding.with_header():
            await send_line(chunk)
    if encoding.words:
        await send_line(b"")
    check_not_truncated(plan, encoding.end)


def _caption(plan: SpeechPlan, words: list[dict[str, Any]]) -> dict[str, Any]:
    timestamps = [
        {"word": word["word"], "start_time": word["start"], "end_time": word["end"]}
        | ({"voice": word["voice"]} if "voice" in word else {})
        for word in words
    ]
    return {"audio_format": plan.format.media_type, "timestamps": timestamps}
