"""Sends audio as a whole file, as a chunked stream, or as server-sent events."""

import base64
from typing import Any

from litestar.openapi import ResponseSpec
from pydantic import BaseModel

from omnibus import OmnibusError, Progress, Usage
from omnibus.audio import Encoding, align_for_base64
from omnibus.encoders import SignalSpec
from omnibus.protocol.requests.speech import SpeechRequest
from omnibus.transport.stream import report_progress
from omnibus_gateway.dispatch.calls import AudioCall, Workers
from omnibus_gateway.errors import ERROR_RESPONSES, error_detail
from omnibus_gateway.responses.reply import EVENT_STREAM, UNBUFFERED, Reply

AUDIO_RESPONSES = ERROR_RESPONSES | {
    200: ResponseSpec(
        bytes, media_type="audio/*", description="The audio, or server-sent events", generate_examples=False
    )
}


async def send_whole(workers: Workers, call: AudioCall[BaseModel], reply: Reply) -> None:
    async with workers.record_audio(call) as recording:
        usage = usage_fields(recording.end.usage)
        await reply.start(
            {
                "Content-Type": call.format.media_type,
                "Content-Length": str(recording.size),
                **_signal_headers(recording.signal),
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


async def send_chunked(workers: Workers, call: AudioCall[BaseModel], reply: Reply) -> None:
    async with workers.stream_audio(call) as encoding:
        await reply.start(
            {"Content-Type": call.format.media_type, **_signal_headers(encoding.encoder.signal), **UNBUFFERED}
        )
        async for chunk in encoding.with_header():
            await reply.write(chunk)
    # Raw audio cannot carry a finish reason, so truncation is an error unless the caller set that limit.
    max_new_tokens = call.request.max_new_tokens if isinstance(call.request, SpeechRequest) else None
    if encoding.end.finish_reason == "length" and not (
        max_new_tokens and max_new_tokens == encoding.end.usage.output_tokens
    ):
        raise OmnibusError("internal", "The model did not stop by itself.")


async def send_events(
    workers: Workers, call: AudioCall[BaseModel], reply: Reply, expected: SignalSpec | None = None
) -> None:
    """Send server-sent events. `expected` fills the headers if a progress event precedes the audio."""

    async def start(signal: SignalSpec | None) -> None:
        if not reply.started:
            await reply.start(EVENT_STREAM | (_signal_headers(signal) if signal else {}))

    async def send_progress(progress: Progress) -> None:
        await start(expected)
        await reply.send_event("progress", step=progress.step, total=progress.total)

    async def send_delta(data: bytes) -> None:
        audio = base64.b64encode(data).decode()
        await reply.send_event("speech.audio.delta", audio=audio, response_format=call.format.name)

    partial_audio = False
    try:
        async with workers.open_stream(call) as frames:
            encoding = Encoding(report_progress(frames, send_progress), call.format.name)
            await encoding.start()
            await start(encoding.encoder.signal)
            partial_audio = True
            if encoding.header:
                await send_delta(encoding.header)
            async for chunk in align_for_base64(aiter(encoding), encoding.encoder.signal.channels):
                await send_delta(chunk)
    except OmnibusError as error:
        if reply.started:
            detail = error_detail(error, error.status).model_dump()
            await reply.send_event(
                "speech.audio.error", error=detail | {"partial_audio": partial_audio, "action": "discard"}
            )
        raise  # Raising also cuts the connection, for clients that ignore the error event.
    await reply.send_event(
        "speech.audio.done", usage=usage_fields(encoding.end.usage), finish_reason=encoding.end.finish_reason
    )


def _signal_headers(signal: SignalSpec) -> dict[str, str]:
    return {"X-Sample-Rate": str(signal.sample_rate), "X-Channels": str(signal.channels)}


def usage_fields(usage: Usage) -> dict[str, Any]:
    input_tokens, output_tokens = usage.input_tokens or 0, usage.output_tokens or 0
    return {
        "input_tokens": input_tokens,
        "output_tokens": output_tokens,
        "total_tokens": input_tokens + output_tokens,
        "input_token_details": {"text_tokens": input_tokens, "audio_tokens": 0},
    }
