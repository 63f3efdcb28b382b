"""Follows one turn of the user's audio until its transcript has been sent."""

import asyncio
from typing import Any

from omnibus import OmnibusError
from omnibus_gateway.realtime.input_buffer import InputBuffer
from omnibus_gateway.realtime.items import Message, Part
from omnibus_gateway.realtime.live_transcript import LiveTranscript, Segments, join_segments, join_texts
from omnibus_gateway.realtime.outbox import describe_error
from omnibus_gateway.realtime.state import SessionState

MIN_AUDIO_MS = 100


class UserTurn:
    """Fills one part of a user's message, which is a new message by default."""

    def __init__(
        self, state: SessionState, buffer: InputBuffer, start_ms: int, item: Message | None = None
    ) -> None:
        self.item = item or Message(role="user", content=[])
        self.start_ms = start_ms
        self.is_paused = False
        self.is_announced = False  # The client has been told that speech has started.
        self._state = state
        self._buffer = buffer
        self._index = len(self.item.content)
        self.item.content.append(Part("input_audio"))
        settings = state.settings
        model = state.models.known(settings)
        self._keeps_audio = bool(model and model.is_omni)
        delay = settings.transcription.delay if settings.transcription else None
        self._live = LiveTranscript(
            buffer,
            start_ms,
            self._transcribe,
            state.tasks,
            delay or ("medium" if settings.type == "transcription" else None),
            lambda text: self._send("delta", delta=text),
        )

    @property
    def needed_from_ms(self) -> int:
        return self.start_ms if self._keeps_audio else self._live.open_ms

    @property
    def has_settled_text(self) -> bool:
        return bool(self._live.settled)

    @property
    def _part(self) -> Part:
        return self.item.content[self._index]

    @property
    def _needs_text(self) -> bool:
        return bool(self._state.settings.transcription) or not self._keeps_audio

    def advance(self, end_ms: int) -> None:
        if self._needs_text:
            self._live.advance(end_ms)

    def pause(self, end_ms: int) -> None:
        """Take the audio so far for the whole turn, and start its transcript."""
        self.resume()
        self.is_paused = True
        # A pass for the words so far would delay the answer. Without an answer, those words are the point.
        if self._state.settings.type == "realtime" and not self._live.is_settling:
            self._live.stop()
        if end_ms - self.start_ms < MIN_AUDIO_MS:
            self._part.text = ""
            return
        if self._keeps_audio:
            self._part.file = self._buffer.wav(self.start_ms, end_ms)
        if self._needs_text:
            file = self._buffer.wav(self._live.open_ms, end_ms)
            work = self._fill(self._part, self._live.settled, file)
            self._part.transcribing = self._state.start_work(work, len(file))

    def resume(self) -> None:
        """Throw away what `pause` began."""
        if self._part.transcribing:
            self._part.transcribing.cancel()
        self.item.content[self._index], self.is_paused = Part("input_audio"), False

    def abandon(self) -> None:
        self.resume()
        self._live.stop()

    def end(self, end_ms: int) -> None:
        if not self.is_paused:
            self.pause(end_ms)
        self._live.stop()

    async def report(self, end_ms: int, earlier: asyncio.Task[None] | None) -> None:
        """Send the transcript if the client wants it, and a failure in any case. Turns keep their order."""
        if pending := [task for task in (earlier, self._part.transcribing) if task]:
            await asyncio.wait(pending)
        part, seconds = self._part, (end_ms - self.start_ms) / 1000
        part.transcribing = None
        if part.error:
            self._send("failed", error=describe_error(part.error))
        elif self._state.settings.transcription and part.text is not None:
            if rest := self._live.unreported(part.text):
                self._send("delta", delta=rest)
            self._send("completed", transcript=part.text, usage={"type": "duration", "seconds": seconds})

    async def _transcribe(self, file: bytes) -> Segments:
        return await self._state.models.transcribe(self._state.settings, file)

    async def _fill(self, part: Part, settled: str, file: bytes) -> None:
        try:
            part.text = join_texts(settled, join_segments(await self._transcribe(file)))
        except OmnibusError as error:
            # A copy holds no traceback, and so no audio.
            part.error = OmnibusError(error.code, error.message, error.param)

    def _send(self, event: str, **fields: Any) -> None:
        self._state.outbox.send(
            f"conversation.item.input_audio_transcription.{event}",
            item_id=self.item.id,
            content_index=self._index,
            **fields,
        )
