"""Sends audio as a whole file, as a chunked stream, or as server-sent events."""

import base64
import json
from typing import Any

from litestar.openapi import ResponseSpec
from pydantic import BaseModel

from omnibus import End, OmnibusError, Progress, Usage
from omnibus.audio import EncodedAudio, Encoding, align_for_base64
from omnibus.encoders import SignalSpec
from omnibus.protocol.requests.speech import SpeechRequest
from omnibus.transport.stream import report_progress
from omnibus_gateway.dispatch.calls import AudioCall, Workers
from omnibus_gateway.errors import ERROR_RESPONSES, error_detail
from omnibus_gateway.responses.reply import EVENT_STREAM, UNBUFFERED, Reply
from omnibus_gateway.responses.word_times import in_milliseconds, word_headers

AUDIO_RESPONSES = ERROR_RESPONSES | {
    200: ResponseSpec(
        bytes, media_type="audio/*", description="The audio, or server-sent events", generate_examples=False
    )
}


async def send_whole(workers: Workers, call: AudioCall[BaseModel], reply: Reply) -> None:
    async with workers.record_audio(call) as recording:
        usage = usage_fields(recording.end.usage)
        timed = isinstance(call.request, SpeechRequest) and call.request.word_timestamps
        await reply.start(
            {
                "Content-Type": call.format.media_type,
                "Content-Length": str(recording.size),
                **signal_headers(recording.signal),
                "X-Finish-Reason": recording.end.finish_reason,
                "X-VLLM-OMNI-INPUT-TOKENS": str(usage["input_tokens"]),
                "X-VLLM-OMNI-OUTPUT-TOKENS": str(usage["output_tokens"]),
                "X-VLLM-OMNI-TOTAL-TOKENS": str(usage["total_tokens"]),
                "X-VLLM-OMNI-INPUT-TEXT-TOKENS": str(usage["input_token_details"]["text_tokens"]),
                "X-VLLM-OMNI-INPUT-AUDIO-TOKENS": str(usage["input_token_details"]["audio_tokens"]),
                **(word_headers(recording.words) if timed else {}),
            }
        )
        async for chunk in recording.chunks():
            await reply.write(chunk)


async def send_chunked(workers: Workers, call: AudioCall[BaseModel], reply: Reply) -> None:
    async with workers.stream_audio(call) as encoding:
        await reply.start(
            {"Content-Type": call.format.media_type, **signal_headers(encoding.encoder.signal), **UNBUFFERED}
        )
        async for chunk in encoding.with_header():
            await reply.write(chunk)
    check_not_truncated(call, encoding.end)


def check_not_truncated(call: AudioCall[BaseModel], end: End) -> None:
    """Where no finish reason can be sent, truncation is an error unless the caller set that limit."""
    max_new_tokens = call.request.max_new_tokens if isinstance(call.request, SpeechRequest) else None
    if end.finish_reason == "length" and not (max_new_tokens and max_new_tokens == end.usage.output_tokens):
        raise OmnibusError("internal", "The model did not stop by itself.")


async def send_events(
    workers: Workers, call: AudioCall[BaseModel], reply: Reply, expected: SignalSpec | None = None
) -> None:
    """Send server-sent events. `expected` fills the headers if a progress event precedes the audio."""

    async def start(signal: SignalSpec | None) -> None:
        if not reply.started:
            await reply.start(EVENT_STREAM | (signal_headers(signal) if signal else {}))

    async def send_progress(progress: Progress) -> None:
        await start(expected)
        await reply.send_event("progress", step=progress.step, total=progress.total)

    async def send_delta(data: bytes) -> None:
        audio = base64.b64encode(data).decode()
        await reply.send_event("speech.audio.delta", audio=audio, response_format=call.format.name)

    async def send_words() -> None:
        if words := encoding.take_words():
            await reply.send_event("speech.audio.timestamps", timestamps=in_milliseconds(words))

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
                await send_words()
                await send_delta(chunk)
            await send_words()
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


async def write_json_with_audio(
    reply: Reply, fields: dict[str, Any], key: str, recording: EncodedAudio
) -> None:
    """Write an object whose last value is a file in base64. The file may be too large to hold in memory."""
    await reply.write(json_prefix(fields, key) + b'"')
    async for chunk in recording.chunks():
        await reply.write(base64.b64encode(chunk))
    await reply.write(b'"}')


def json_prefix(fields: dict[str, Any], last_key: str) -> bytes:
    """Serialize a JSON object up to, but not including, the value of its last key."""
    return json.dumps(fields | {last_key: None}).removesuffix("null}").encode()


def signal_headers(signal: SignalSpec) -> dict[str, str]:
    return {"X-Sample-Rate": str(signal.sample_rate), "X-Channels": str(signal.channels)}


def usage_fields(usage: Usage) -> dict[str, Any]:
    input_tokens, output_tokens = usage.input_tokens or 0, usage.output_tokens or 0
    return {
        "input_tokens": input_tokens,
        "output_tokens": output_tokens,
        "total_tokens": input_tokens + output_tokens,
        "input_token_details": {"text_tokens": input_tokens, "audio_tokens": 0},
    }
