"""POST /v1/audio/speech: the request, and the defaults that depend on whose client sent it."""

from dataclasses import dataclass
from typing import Literal

from litestar import post
from litestar.openapi import ResponseSpec
from litestar.types import ASGIApp
from pydantic import Field

from omnibus import Client, OmnibusError, SpeechRequest
from omnibus.audio import MEDIA_TYPES, AudioFormat
from omnibus.errors import listed, quoted
from omnibus.requests import SpeechFields
from omnibus_gateway.audio_replies import Delivery, send_chunked, send_events, send_whole
from omnibus_gateway.catalog import Catalog, is_openai_model
from omnibus_gateway.errors import ErrorBody
from omnibus_gateway.replies import Reply, replying

MAX_BODY_BYTES = 16 * 1024 * 1024
OPENAI_PCM_RATE = 24_000
OPENAI_VOICES = frozenset(
    (
        "alloy",
        "ash",
        "ballad",
        "cedar",
        "coral",
        "echo",
        "fable",
        "marin",
        "nova",
        "onyx",
        "sage",
        "shimmer",
        "verse",
    )
)


class SpeechBody(SpeechFields):
    model: str = Field(default="", description="Absent, or one of OpenAI's names: the default speech model.")
    response_format: str | None = Field(default=None, description="`wav`, or `pcm` (bare s16le).")
    stream: bool | None = Field(
        default=None, description="`true`: server-sent events. `false`: a whole file."
    )
    stream_format: Literal["audio", "sse"] | None = Field(
        default=None, description="`audio`: the file's bytes as they are made. `sse`: server-sent events."
    )


@dataclass(frozen=True)
class _Plan:
    model: str
    request: SpeechRequest
    audio_format: AudioFormat
    deliver: Delivery


@post(
    "/v1/audio/speech",
    status_code=200,
    request_max_body_size=MAX_BODY_BYTES,
    summary="Speak a text",
    responses={
        200: ResponseSpec(bytes, media_type="audio/wav", description="The speech", generate_examples=False),
        **{
            status: ResponseSpec(ErrorBody, description=meaning, generate_examples=False)
            for status, meaning in {
                400: "A bad field, which `param` names",
                404: "No such model",
                413: "The body is too large",
                429: "The worker and its queue are full",
                500: "The model failed",
                502: "The worker was lost",
                503: "No worker, or no broker",
            }.items()
        },
    },
)
async def create_speech(data: SpeechBody, client: Client, catalog: Catalog) -> ASGIApp:
    plan = await _plan(data, catalog)

    async def respond(reply: Reply) -> None:
        try:
            async with client.run("tts", plan.model, plan.request) as frames:
                await plan.deliver(frames, plan.audio_format, reply)
        except OmnibusError as error:
            raise (
                await catalog.absence(data.model, plan.model) if error.code == "no_worker" else error
            ) from None

    return replying(respond)


async def _plan(body: SpeechBody, catalog: Catalog) -> _Plan:
    """OpenAI's clients and vLLM-Omni's expect different defaults of format, pcm rate and chunking."""
    model = await catalog.speech_model(body.model)
    openai_voice = await _is_openai_voice(body.voice, model, catalog)
    openai_style = openai_voice or is_openai_model(body.model)

    audio_format = _served_format(body.response_format or ("mp3" if openai_style else "wav"))
    request = SpeechRequest.model_construct(
        **{name: getattr(body, name) for name in SpeechFields.model_fields}
    )
    request.dtype = "int16"
    request.voice = catalog.routing.voice_aliases.get(
        (body.voice or "").lower(), None if openai_voice else body.voice
    )
    if openai_style and audio_format == "pcm":
        request.sample_rate = body.sample_rate or OPENAI_PCM_RATE

    if body.stream is False:
        deliver = send_whole
    elif body.stream_format == "sse" or (body.stream and not body.stream_format):
        deliver = send_events
    else:
        deliver = send_chunked if body.stream_format or openai_style or audio_format != "wav" else send_whole
    return _Plan(model, request, audio_format, deliver)


async def _is_openai_voice(voice: str | None, model: str, catalog: Catalog) -> bool:
    if voice is None or voice.lower() not in OPENAI_VOICES:
        return False
    card = await catalog.card("tts", model)
    return card is None or voice.lower() not in map(str.lower, card.capabilities["supported_speakers"])


def _served_format(name: str) -> AudioFormat:
    for served in MEDIA_TYPES:
        if name.lower() == served:
            return served
    message = f"response_format: {quoted(name)} is not served. Set it to one of: {listed(MEDIA_TYPES)}."
    raise OmnibusError("unsupported", message, "response_format")
