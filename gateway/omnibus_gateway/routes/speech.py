"""Serves POST /v1/audio/speech."""

from functools import partial
from typing import Literal

from litestar import post
from litestar.types import ASGIApp
from pydantic import Field

from omnibus.errors import unsupported_field
from omnibus_gateway.dispatch.speech_plan import SpeechDispatcher, SpeechParams
from omnibus_gateway.responses.audio import AUDIO_RESPONSES, send_chunked, send_events, send_whole
from omnibus_gateway.responses.reply import reply_with

MAX_BODY_BYTES = 16 * 1024 * 1024


class SpeechBody(SpeechParams):
    stream: bool | None = Field(
        default=None, description="`true`: server-sent events. `false`: a whole file."
    )
    stream_format: Literal["audio", "sse"] | None = Field(
        default=None, description="`audio`: the file's bytes as they are made. `sse`: server-sent events."
    )


@post(
    "/v1/audio/speech",
    status_code=200,
    request_max_body_size=MAX_BODY_BYTES,
    summary="Speak a text",
    responses=AUDIO_RESPONSES,
)
async def create_speech(data: SpeechBody, dispatcher: SpeechDispatcher) -> ASGIApp:
    plan = await dispatcher.plan(data)
    if data.stream is False:
        deliver = send_whole
    elif data.stream_format == "sse" or (data.stream and not data.stream_format):
        deliver = send_events
    elif data.stream_format and data.word_timestamps:
        raise unsupported_field(
            "word_timestamps",
            "A stream of raw audio has no place for them. Leave out `stream_format`, or set it to `sse`.",
        )
    elif data.stream_format or (plan.chunked and not data.word_timestamps):
        deliver = send_chunked
    else:
        deliver = send_whole
    return reply_with(partial(deliver, dispatcher, plan))
