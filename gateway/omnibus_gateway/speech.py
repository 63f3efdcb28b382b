"""POST /v1/audio/speech: one whole file, its bytes as they come, or server-sent events."""

import base64
import json
from typing import Any, Literal

from litestar import post
from litestar.openapi import ResponseSpec
from litestar.types import ASGIApp
from pydantic import Field

from omnibus import OmnibusError, Usage
from omnibus.audio import Encoding, unpadded
from omnibus_gateway.errors import ERROR_RESPONSES, error_detail
from omnibus_gateway.replies import Reply, replying
from omnibus_gateway.speaker import Plan, Speaker, SpeechOrder

MAX_BODY_BYTES = 16 * 1024 * 1024
_UNBUFFERED = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
_SPEECH = ResponseSpec(
    bytes, media_type="audio/*", description="The speech, or server-sent events", generate_examples=False
)


class SpeechBody(SpeechOrder):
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
    responses={200: _SPEECH, **ERROR_RESPONSES},
)
async def create_speech(data: SpeechBody, speaker: Speaker) -> ASGIApp:
    plan = await speaker.plan(data)
    if data.stream is False:
        deliver = _send_whole
    elif data.stream_format == "sse" or (data.stream and not data.stream_format):
        deliver = _send_events
    else:
        deliver = _send_chunked if data.stream_format or plan.chunked else _send_whole

    async def respond(reply: Reply) -> None:
        await deliver(speaker, plan, reply)
        await reply.write(b"", last=True)

    return replying(respond)


async def _send_whole(speaker: Speaker, plan: Plan, reply: Reply) -> None:
    async with speaker.recording(plan) as recording:
        usage = usage_fields(recording.end.usage)
        await reply.start(
            {
                "Content-Type": plan.format.media_type,
                "Content-Length": str(recording.size),
                "X-Sample-Rate": str(recording.sample_rate),
                "X-Finish-Reason": recording.end.finish_reason,
                "X-VLLM-OMNI-INPUT-TOKENS": str(usage["input_tokens"]),
                "X-VLLM-OMNI-OUTPUT-TOKENS": str(usage["output_tokens"]),
                "X-VLLM-OMNI-TOTAL-TOKENS": str(usage["total_tokens"]),
                "X-VLLM-OMNI-INPUT-TEXT-TOKENS": str(usage["input_token_details"]["text_tokens"]),
                "X-VLLM-OMNI-INPUT-AUDIO-TOKENS": str(usage["input_token_details"]["audio_tokens"]),
            }
        )
        async for chunk in recording.chunks():
            await reply.write(chunk)


async def _send_chunked(speaker: Speaker, plan: Plan, reply: Reply) -> None:
    async with speaker.encoding(plan) as encoding:
        await reply.start(_stream_headers(plan.format.media_type, encoding))
        async for chunk in encoding.with_header():
            await reply.write(chunk)


async def _send_events(speaker: Speaker, plan: Plan, reply: Reply) -> None:
    async def send(kind: str, **fields: Any) -> None:
        await reply.write(f"event: {kind}\ndata: {json.dumps({'type': kind, **fields})}\n\n".encode())

    async def send_delta(data: bytes) -> None:
        await send(
            "speech.audio.delta", audio=base64.b64encode(data).decode(), response_format=plan.format.name
        )

    async with speaker.encoding(plan) as encoding:
        await reply.start(_stream_headers("text/event-stream", encoding))
        if encoding.header:
            await send_delta(encoding.header)
        try:
            async for piece in unpadded(aiter(encoding)):
                await send_delta(piece)
        except OmnibusError as error:
            detail = error_detail(error, error.status).model_dump()
            await send("speech.audio.error", error=detail | {"partial_audio": True, "action": "discard"})
            raise  # and cut the connection, for the clients that ignore that event
    await send(
        "speech.audio.done", usage=usage_fields(encoding.end.usage), finish_reason=encoding.end.finish_reason
    )


def _stream_headers(media_type: str, encoding: Encoding) -> dict[str, str]:
    return {"Content-Type": media_type, "X-Sample-Rate": str(encoding.encoder.sample_rate), **_UNBUFFERED}


def usage_fields(usage: Usage) -> dict[str, Any]:
    input_tokens, output_tokens = usage.input_tokens or 0, usage.output_tokens or 0
    return {
        "input_tokens": input_tokens,
        "output_tokens": output_tokens,
        "total_tokens": input_tokens + output_tokens,
        "input_token_details": {"text_tokens": input_tokens, "audio_tokens": 0},
    }
