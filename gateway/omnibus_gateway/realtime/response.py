"""Turns the frames of one answer into a response's events."""

import base64
import time
from collections.abc import AsyncIterator
from typing import Any

import numpy as np

from omnibus import Audio, End, Frame, OmnibusError, Text, Usage
from omnibus.audio import Base64Aligner
from omnibus.encoders import Encoder, open_encoder
from omnibus.playback import PlaybackClock
from omnibus_gateway.realtime.conversation import Conversation
from omnibus_gateway.realtime.history import LeftOut
from omnibus_gateway.realtime.items import FunctionCall, Item, Message, Part
from omnibus_gateway.realtime.outbox import Outbox, describe_error, new_id
from omnibus_gateway.realtime.settings import Settings
from omnibus_gateway.realtime.spoken_text import SpokenText

_MAX_DELTA_SECONDS = 1  # On a slow link, an interruption's events wait behind one delta.


class Response:
    """`conversation` is None for a response that is kept out of it."""

    def __init__(
        self,
        outbox: Outbox,
        settings: Settings,
        conversation: Conversation | None,
        metadata: dict[str, Any] | None = None,
    ) -> None:
        self.id = new_id("resp")
        self.usage = Usage()
        self.reads_history = True  # This is false if the client gave the response an input of its own.
        self.playback = PlaybackClock()
        self.first_audio_at: float | None = None
        self._outbox = outbox
        self.settings = settings
        self._conversation = conversation
        self._metadata = metadata
        self._known = set(conversation.items if conversation else ())
        self._output: list[Item] = []
        self._message: Message | None = None
        self._spoken = SpokenText(settings.audio.output.speed)
        self._calls: list[dict[str, Any]] = []
        self._encoder: Encoder | None = None
        self._aligner = Base64Aligner()
        self._send_response("created", "in_progress")

    async def stream(self, frames: AsyncIterator[Frame]) -> None:
        """Send the frames, and end the response. If this is cancelled, call `cancel`."""
        try:
            async for frame in frames:
                if isinstance(frame, Text):
                    self._add_text(frame)
                elif isinstance(frame, Audio):
                    await self._add_audio(frame)
                elif isinstance(frame, LeftOut) and self._conversation and self.reads_history:
                    self._conversation.remove([item for item in self._known if item.id in frame.item_ids])
                elif isinstance(frame, End):
                    return self._complete(frame)
                await self._outbox.drain()
        except OmnibusError as error:
            self._finish("failed", error=describe_error(error))

    def cancel(self, reason: str) -> None:
        self._finish("cancelled", reason=reason)

    def stop_playback(self) -> None:
        """Keep the words that a client has played by now, if it played them as they came."""
        now = time.monotonic()
        played = self._spoken.seconds - self.playback.buffered_at(now)
        self.playback.underrun_at = now
        if self._message:  # The client may have told us already, and it knows better.
            self._message.truncate(min(played, self._spoken.stopped_at))

    def _add_text(self, frame: Text) -> None:
        self._calls += frame.tool_calls or ()
        # Space around a tool call is no message.
        if text := frame.text if self._spoken.text else frame.text.lstrip():
            self._open_message()
            self._spoken.text += text
            kind = "output_audio_transcript" if self.settings.speaks else "output_text"
            self._send_content(f"{kind}.delta", delta=text)
        self._spoken.add_word_times(frame.words or [])

    async def _add_audio(self, frame: Audio) -> None:
        self._open_message()
        mono = np.atleast_2d(frame.samples).mean(0).astype(frame.samples.dtype)
        step = _MAX_DELTA_SECONDS * frame.sample_rate
        for start in range(0, len(mono), step):
            await self._outbox.drain()
            piece = Audio(samples=mono[start : start + step], sample_rate=frame.sample_rate)
            self._encoder = self._encoder or open_encoder(self.settings.audio.output.format.encoding, piece)
            self._send_audio(self._aligner.feed(self._encoder.encode(piece)))
            self._spoken.seconds += piece.seconds
            self.playback.extend(piece.seconds, now := time.monotonic())
            self.first_audio_at = self.first_audio_at or now

    def _send_audio(self, data: bytes) -> None:
        if data:
            self._send_content("output_audio.delta", delta=base64.b64encode(data).decode())

    def _complete(self, end: End) -> None:
        self.usage = end.usage
        self._spoken.is_complete = True
        if self._encoder:
            self._send_audio(self._aligner.remainder + self._encoder.flush())
        if end.finish_reason == "length":
            self._finish("incomplete", reason="max_output_tokens")
        else:
            self._finish("completed")

    def _finish(self, status: str, **details: Any) -> None:
        self._close_message("completed" if status == "completed" else "incomplete")
        # Some clients run a call whatever its status, so one is sent only with an answer that has ended.
        for call in self._calls if self._spoken.is_complete else ():
            self._send_call(call["id"] or new_id("call"), **call["function"])
        status_details = {"type": status, **details} if details else None
        self._send_response("done", status, status_details=status_details, usage=_describe_usage(self.usage))

    def _open_message(self) -> None:
        if not self._message:
            speech = self._spoken if self.settings.speaks else None
            self._message = Message(role="assistant", content=[], status="in_progress", speech=speech)
            self._add_item(self._message)
            self._message.content.append(Part("output_audio" if speech else "output_text", ""))
            self._send_content("content_part.added", part=self._describe_part(""))

    def _close_message(self, status: str) -> None:
        if self._message:
            text = self._spoken.heard if self.settings.speaks else self._spoken.text
            self._message.content[0].text = text
            if self.settings.speaks:
                self._send_content("output_audio.done")
                self._send_content("output_audio_transcript.done", transcript=text)
            else:
                self._send_content("output_text.done", text=text)
            self._send_content("content_part.done", part=self._describe_part(text))
            self._close_item(self._message, status)

    def _send_call(self, call_id: str, name: str, arguments: str) -> None:
        self._add_item(call := FunctionCall(call_id=call_id, name=name, arguments="", status="in_progress"))
        call.arguments = arguments
        place = {"item_id": call.id, "call_id": call_id}
        self._send("function_call_arguments.delta", **place, delta=arguments)
        self._send("function_call_arguments.done", **place, name=name, arguments=arguments)
        self._close_item(call, "completed")

    def _add_item(self, item: Item) -> None:
        self._output.append(item)
        self._send("output_item.added", item=item.describe())
        if self._conversation:
            self._conversation.insert_answer(item, self._known)
            self._known.add(item)
            self._conversation.announce(item, "added")

    def _close_item(self, item: Item, status: str) -> None:
        item.status = status
        if self._conversation:
            self._conversation.announce(item, "done")
        self._send("output_item.done", item=item.describe())

    def _describe_part(self, text: str) -> dict[str, Any]:
        return (
            {"type": "audio", "transcript": text} if self.settings.speaks else {"type": "text", "text": text}
        )

    def _send_content(self, event: str, **fields: Any) -> None:
        self._send(event, item_id=self._output[-1].id, content_index=0, **fields)

    def _send(self, event: str, **fields: Any) -> None:
        self._outbox.send(
            f"response.{event}", response_id=self.id, output_index=len(self._output) - 1, **fields
        )

    def _send_response(self, event: str, status: str, **fields: Any) -> None:
        response = {
            "id": self.id,
            "object": "realtime.response",
            "status": status,
            "status_details": None,
            "output": [item.describe() for item in self._output],
            "conversation_id": self._conversation and self._conversation.id,
            "output_modalities": self.settings.output_modalities,
            "max_output_tokens": self.settings.max_output_tokens,
            "metadata": self._metadata,
        }
        self._outbox.send(f"response.{event}", response=response | fields)


def _describe_usage(usage: Usage) -> dict[str, Any]:
    read, written, cached = usage.input_tokens or 0, usage.output_tokens or 0, usage.cached_tokens or 0
    return {
        "input_tokens": read,
        "output_tokens": written,
        "total_tokens": read + written,
        "input_token_details": {
            "text_tokens": read,
            "audio_tokens": 0,
            "cached_tokens": cached,
            "cached_tokens_details": {"text_tokens": cached, "audio_tokens": 0},
        },
        "output_token_details": {"text_tokens": written, "audio_tokens": 0},
    }
