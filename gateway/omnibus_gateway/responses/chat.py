"""Turns a chat's frames into a completion, or into streamed chunks."""

import asyncio
import base64
import json
import secrets
import time
from collections.abc import AsyncIterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from pydantic import BaseModel

from omnibus import Audio, End, Frame, Image, Text
from omnibus.audio import Base64Aligner, record
from omnibus.encoders import to_int16
from omnibus.errors import invalid_field
from omnibus.formats import AudioFormat, get_audio_format
from omnibus.images import encode_image
from omnibus.transport.stream import prepend_frames
from omnibus_gateway.dispatch.calls import WorkerCall, Workers
from omnibus_gateway.responses.reply import Reply

_AUDIO_ID = "audio_"
_AUDIO_ID_SECONDS = 24 * 3600  # An id never expires, but clients expect an expiry time.


def decode_audio_id(audio_id: str) -> str:
    """Decode the transcript in an audio id.

    A later turn may refer to an answer by this id alone, and the gateway keeps no state.
    """
    with suppress(ValueError):
        if audio_id.startswith(_AUDIO_ID) and (text := base64.b32decode(audio_id.removeprefix(_AUDIO_ID))):
            return text.decode()
    raise invalid_field(
        "messages", "This `audio.id` is not from this server. Send the transcript as `content`."
    )


@dataclass(frozen=True)
class SpeechDelivery:
    """How a reply carries speech, if it has any.

    OpenAI streams it as one PCM stream in `delta.audio`. vLLM-Omni sends a file in each chunk's `content`.
    """

    format: AudioFormat = field(default_factory=partial(get_audio_format, "wav"))
    as_openai: bool = False
    is_requested: bool = False


@dataclass
class _Answer:
    """Collects a chat's output as it arrives."""

    text: str = ""
    reasoning: str = ""
    tool_calls: list[dict[str, Any]] = field(default_factory=list)
    image_parts: list[dict[str, Any]] = field(default_factory=list)
    num_samples: int = 0
    end: End = field(default_factory=End)

    async def accumulate(self, frames: AsyncIterator[Frame]) -> AsyncIterator[Frame]:
        """Yield the frames, and add each to this answer."""
        async for frame in frames:
            if isinstance(frame, Text):
                self.text += frame.text
                self.reasoning += frame.reasoning or ""
                self.tool_calls += frame.tool_calls or ()
            elif isinstance(frame, Audio):
                self.num_samples += frame.samples.shape[-1]
            elif isinstance(frame, Image):
                self.image_parts.append(await asyncio.to_thread(_encode_image_part, frame))
            elif isinstance(frame, End):
                self.end = frame
            yield frame

    @property
    def finish_reason(self) -> str:
        return (
            "tool_calls" if self.tool_calls and self.end.finish_reason == "stop" else self.end.finish_reason
        )

    @property
    def audio_id(self) -> str:
        return _AUDIO_ID + base64.b32encode(self.text.encode()).decode()

    @property
    def usage(self) -> dict[str, Any]:
        prompt_tokens, completion_tokens = self.end.usage.input_tokens or 0, self.end.usage.output_tokens or 0
        return {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": completion_tokens,
            "total_tokens": prompt_tokens + completion_tokens,
            "prompt_tokens_details": {"cached_tokens": self.end.usage.cached_tokens or 0},
        }


async def send_completion(
    workers: Workers, call: WorkerCall[BaseModel], speech: SpeechDelivery, reply: Reply
) -> None:
    choice, usage = await workers.collect_response(call, partial(_collect_completion, speech.format))
    body = _common_fields("chat.completion", call.model) | {"choices": [choice], "usage": usage}
    await reply.send_body(
        {"Content-Type": "application/json"}, (await asyncio.to_thread(json.dumps, body)).encode()
    )


async def _collect_completion(
    audio_format: AudioFormat, frames: AsyncIterator[Frame]
) -> tuple[dict[str, Any], dict[str, Any]]:
    answer, message, metadata = _Answer(), dict[str, Any](role="assistant"), dict[str, Any]()
    async for frame in (accumulated := answer.accumulate(frames)):
        if isinstance(frame, Audio):  # This branch consumes the remaining frames.
            data, metadata = await _encode_audio_file(frame, accumulated, audio_format)
            message["audio"] = {
                "id": answer.audio_id,
                "data": data,
                "expires_at": _expires_at(),
                "transcript": answer.text,
            }
    message["content"] = (answer.text.rstrip() or None) if answer.tool_calls else answer.text
    if answer.image_parts:
        message["content"] = [
            *([{"type": "text", "text": answer.text}] if answer.text else []),
            *answer.image_parts,
        ]
    message |= {"tool_calls": answer.tool_calls} if answer.tool_calls else {}
    message |= {"reasoning_content": answer.reasoning} if answer.reasoning else {}
    choice = {"index": 0, "message": message, "logprobs": None, "finish_reason": answer.finish_reason}
    return choice | metadata, answer.usage


async def send_chunks(
    workers: Workers, call: WorkerCall[BaseModel], speech: SpeechDelivery, include_usage: bool, reply: Reply
) -> None:
    """Stream a completion as server-sent events."""
    common, answer = _common_fields("chat.completion.chunk", call.model), _Answer()
    sends_transcript = speech.as_openai and speech.is_requested
    aligner = Base64Aligner()

    async with reply.open_data_stream() as send_data, workers.open_stream(call) as frames:

        async def send(modality: str, delta: dict[str, Any], **fields: Any) -> None:
            choice = {"index": 0, "delta": delta, "logprobs": None, "finish_reason": None} | fields
            await send_data(common | {"modality": modality, "choices": [choice]})

        await send("text", {"role": "assistant", "content": ""})
        async for frame in answer.accumulate(frames):
            if isinstance(frame, Text) and (
                delta := _text_delta(frame, len(answer.tool_calls), sends_transcript)
            ):
                await send("text", delta)
            elif isinstance(frame, Audio) and speech.as_openai:
                if not sends_transcript:  # The pipeline speaks by default, though no audio was requested.
                    sends_transcript = True
                    await send("text", {"audio": {"transcript": answer.text}})
                piece = aligner.feed(to_int16(frame.samples).T.astype("<i2").tobytes())
                await send("audio", {"audio": {"data": base64.b64encode(piece).decode()}})
            elif isinstance(frame, Audio):
                data, metadata = await _encode_audio_file(frame, prepend_frames(End()), speech.format)
                await send("audio", {"content": data}, **metadata)
            elif isinstance(frame, Image):
                await send("image", {"content": answer.image_parts[-1:]})
        if speech.as_openai and answer.num_samples:
            data = base64.b64encode(aligner.remainder).decode()
            await send("audio", {"audio": {"id": answer.audio_id, "data": data}})
            await send("audio", {"audio": {"expires_at": _expires_at()}})
        await send("text", {}, finish_reason=answer.finish_reason)
        if include_usage:
            await send_data(common | {"modality": "text", "choices": [], "usage": answer.usage})


def _text_delta(frame: Text, num_tool_calls: int, sends_transcript: bool) -> dict[str, Any]:
    calls = frame.tool_calls or []
    delta = {
        "content": frame.text,
        "audio": sends_transcript and frame.text and {"transcript": frame.text},
        "reasoning_content": frame.reasoning,
        "tool_calls": [
            {"index": index} | call for index, call in enumerate(calls, num_tool_calls - len(calls))
        ],
    }
    return {key: value for key, value in delta.items() if value}


def _encode_image_part(image: Image) -> dict[str, Any]:
    data = base64.b64encode(encode_image(image.pixels, "png")).decode()
    return {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{data}"}}


async def _encode_audio_file(
    first: Audio, rest: AsyncIterator[Frame], audio_format: AudioFormat
) -> tuple[str, dict[str, Any]]:
    """Return the audio as a file in base64, and the choice's `audio_metadata` field."""
    async with record(prepend_frames(first, rest), audio_format.name) as recording:
        data = "".join([base64.b64encode(chunk).decode() async for chunk in recording.chunks()])
    signal = recording.signal
    metadata = {
        "format": audio_format.name,
        "sample_rate_hz": signal.sample_rate,
        "channels": signal.channels,
    }
    return data, {"audio_metadata": metadata | {"frame_count": round(recording.seconds * signal.sample_rate)}}


def _common_fields(object_type: str, model: str) -> dict[str, Any]:
    return {
        "id": f"chatcmpl-{secrets.token_hex(12)}",
        "object": object_type,
        "created": int(time.time()),
        "model": model,
    }


def _expires_at() -> int:
    return int(time.time()) + _AUDIO_ID_SECONDS
