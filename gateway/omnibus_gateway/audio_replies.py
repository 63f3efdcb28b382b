"""Audio frames as a response: one whole file, its bytes as they come, or server-sent events."""

import asyncio
import base64
import json
from collections.abc import Awaitable, Callable
from typing import Any

from omnibus import Audio, End, Frame, OmnibusError, Stream, Usage
from omnibus.audio import MEDIA_TYPES, AudioFormat, file_header, first_audio, pcm_bytes, record
from omnibus_gateway.errors import error_detail
from omnibus_gateway.replies import Reply

Delivery = Callable[[Stream, AudioFormat, Reply], Awaitable[None]]

_READ_BYTES = 256 * 1024
_UNBUFFERED = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}


async def send_whole(frames: Stream, audio_format: AudioFormat, reply: Reply) -> None:
    async with record(frames, audio_format) as recording:
        usage = _usage(recording.end.usage)
        await reply.start(
            {
                "Content-Type": MEDIA_TYPES[audio_format],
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
        while data := await asyncio.to_thread(recording.file.read, _READ_BYTES):
            await reply.write(data)
    await reply.write(b"", last=True)


async def send_chunked(frames: Stream, audio_format: AudioFormat, reply: Reply) -> None:
    first = await first_audio(frames)
    await reply.start(_stream_headers(MEDIA_TYPES[audio_format], first))
    await reply.write(file_header(audio_format, first) + pcm_bytes(first))
    async for frame in frames:
        if isinstance(frame, Audio):
            await reply.write(pcm_bytes(frame))
    await reply.write(b"", last=True)


async def send_events(frames: Stream, audio_format: AudioFormat, reply: Reply) -> None:
    async def send(kind: str, **fields: Any) -> None:
        await reply.write(f"event: {kind}\ndata: {json.dumps({'type': kind, **fields})}\n\n".encode())

    async def send_delta(data: bytes) -> None:
        if data:
            await send(
                "speech.audio.delta", audio=base64.b64encode(data).decode(), response_format=audio_format
            )

    first = await first_audio(frames)
    await reply.start(_stream_headers("text/event-stream", first))
    await send_delta(file_header(audio_format, first))
    frame: Frame = first
    pcm = b""
    try:
        while not isinstance(frame, End):
            if isinstance(frame, Audio):
                # Clients join the base64 as text, so no piece but the last may need padding.
                pcm += pcm_bytes(frame)
                whole = len(pcm) - len(pcm) % 6
                await send_delta(pcm[:whole])
                pcm = pcm[whole:]
            frame = await anext(frames)
    except OmnibusError as error:
        detail = error_detail(error, error.status).model_dump()
        await send("speech.audio.error", error=detail | {"partial_audio": True, "action": "discard"})
        raise  # and cut the connection, for the clients that ignore that event
    await send_delta(pcm)
    await send("speech.audio.done", usage=_usage(frame.usage), finish_reason=frame.finish_reason)
    await reply.write(b"", last=True)


def _stream_headers(media_type: str, first: Audio) -> dict[str, str]:
    return {"Content-Type": media_type, "X-Sample-Rate": str(first.sample_rate), **_UNBUFFERED}


def _usage(usage: Usage) -> dict[str, Any]:
    input_tokens, output_tokens = usage.input_tokens or 0, usage.output_tokens or 0
    return {
        "input_tokens": input_tokens,
        "output_tokens": output_tokens,
        "total_tokens": input_tokens + output_tokens,
        "input_token_details": {"text_tokens": input_tokens, "audio_tokens": 0},
    }
