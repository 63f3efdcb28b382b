"""Divides a session's audio into turns, at the detector's word or the client's."""

import asyncio
import time
from contextlib import aclosing

from omnibus import Client, OmnibusError
from omnibus.errors import invalid_field
from omnibus.protocol.frames import Turn
from omnibus_gateway.realtime.input_buffer import InputBuffer
from omnibus_gateway.realtime.outbox import ProtocolError
from omnibus_gateway.realtime.responder import Responder
from omnibus_gateway.realtime.settings import Settings, TurnDetection
from omnibus_gateway.realtime.state import SessionState
from omnibus_gateway.realtime.turn_stream import detect_turns
from omnibus_gateway.realtime.user_turn import MIN_AUDIO_MS, UserTurn

MAX_BUFFER_BYTES = 16 * 1024 * 1024
# A client that sends faster than the workers listen is slowed down, for this long at most.
ROOM_SECONDS = 10.0
_POLL_SECONDS = 0.05
# Audio that stays this near to real time comes from a microphone.
_LIVE_TOLERANCE_SECONDS = 1.0


class Listener:
    def __init__(self, state: SessionState, responder: Responder, client: Client) -> None:
        self._state = state
        self._responder = responder
        self._client = client
        self._buffer = InputBuffer(state.settings.audio.input.format.sample_rate)
        self._turn: UserTurn | None = None
        self._detection: asyncio.Task[None] | None = None
        self._idle_timer: asyncio.Task[None] | None = None
        self._full_since: float | None = None
        self._reporting: asyncio.Task[None] | None = None
        self._last_turn_at = 0.0
        self._live_since = self._clock_offset = 0.0

    def check(self, settings: Settings) -> None:
        if self._turn and settings.audio.input.format.sample_rate != self._buffer.sample_rate:
            raise invalid_field("audio.input.format", "Commit or clear the audio before its rate changes.")

    def apply_update(self, old: Settings) -> None:
        new = self._state.settings
        if new.audio.input.format.sample_rate != self._buffer.sample_rate:
            self._stop_detection()
            self._buffer = InputBuffer(new.audio.input.format.sample_rate, self._buffer.end_ms)
        if new.turn_detection != old.turn_detection:
            self._stop_detection()
            self._resume()
            if (turn := self._turn) and new.turn_detection and not turn.is_announced:
                # The detector finds the turn anew, unless some of its audio has become text and been freed.
                if turn.has_settled_text:
                    self._announce(turn)
                else:
                    self._abandon_turn()
        if (new.type, new.turn_detection) != (old.type, old.turn_detection):
            self._restart_idle_timer()
        self._listen()

    async def append(self, pcm: bytes) -> None:
        if not pcm:
            return
        await self._wait_for_room(len(pcm))
        self._buffer.append(pcm)
        offset = time.monotonic() - self._buffer.end_ms / 1000
        if abs(offset - self._clock_offset) > _LIVE_TOLERANCE_SECONDS:
            self._live_since, self._clock_offset = time.monotonic(), offset
        self._listen()

    def commit(self) -> None:
        turn, end_ms = self._turn, self._buffer.end_ms
        milliseconds = end_ms - (turn.start_ms if turn else self._buffer.start_ms)
        # Transcription clients take any error for a fatal one, so they get an empty transcript.
        if milliseconds < MIN_AUDIO_MS and self._state.settings.type == "realtime":
            message = f"A commit needs {MIN_AUDIO_MS} ms of audio, and the buffer has {milliseconds} ms."
            raise ProtocolError("input_audio_buffer_commit_empty", message)
        self._stop_detection()
        self._resume()
        self._commit(turn or self._open_turn(self._buffer.start_ms), end_ms)

    def clear(self) -> None:
        self._stop_detection()
        self._abandon_turn()
        self._buffer.drop_before(self._buffer.end_ms)
        self._state.outbox.send("input_audio_buffer.cleared")

    def report(self, turn: UserTurn, end_ms: int) -> None:
        self._reporting = self._state.start_work(turn.report(end_ms, self._reporting))

    def _listen(self) -> None:
        """Have the detector, or else an open turn, follow the audio."""
        if self._detection or self._buffer.end_ms == self._buffer.start_ms:
            return
        if detection := self._state.settings.turn_detection:
            self._detection = self._state.tasks.create_task(self._detect(detection))
        else:
            self._turn = self._turn or self._open_turn(self._buffer.start_ms)
            self._turn.advance(self._buffer.end_ms)

    async def _wait_for_room(self, size: int) -> None:
        """Wait only once, or the commit that would make room could never be read."""
        while True:
            if self._turn and not self._detection:
                self._buffer.drop_before(self._turn.needed_from_ms)
            if len(self._buffer) + self._state.backlog.size + size <= MAX_BUFFER_BYTES:
                self._full_since = None
                return
            self._full_since = self._full_since or time.monotonic()
            if time.monotonic() > self._full_since + ROOM_SECONDS:
                raise OmnibusError(
                    "too_large",
                    f"audio: {MAX_BUFFER_BYTES >> 20} MiB of audio are waiting, so this was dropped. "
                    "Commit or clear the buffer, and send it again.",
                    "audio",
                )
            await asyncio.sleep(_POLL_SECONDS)

    async def _detect(self, detection: TurnDetection) -> None:
        async with aclosing(detect_turns(self._client, self._buffer, detection.request_fields)) as events:
            async for event in events:
                if isinstance(event, OmnibusError):
                    self._state.outbox.send_error(event)
                    self._resume()
                    self._end_turn(self._buffer.end_ms, detection)
                else:
                    self._on_turn_event(event, detection)

    def _on_turn_event(self, event: Turn, detection: TurnDetection) -> None:
        turn, position_ms = self._turn, event.audio_ms
        if not turn:
            self._buffer.drop_before(position_ms)
            if event.event == "start":
                self._start_turn(detection)
            return
        match event.event:
            case "speech":
                turn.advance(position_ms)
            case "pause":
                turn.pause(position_ms)
                if self._answers(detection):
                    self._responder.start_draft(turn.item)
            case "resume" | "start":
                self._resume()
            case "end":
                self._end_turn(position_ms, detection)
            case "silence" if position_ms > self._buffer.start_ms:  # A new detector heard no turn there.
                self._end_turn(position_ms, detection)

    def _start_turn(self, detection: TurnDetection) -> None:
        self._turn = self._open_turn(self._buffer.start_ms)
        self._announce(self._turn)
        if detection.interrupt_response:
            # A script that sends files plays nothing, so its complete answers stay whole.
            latest = self._responder.latest
            self._responder.interrupt(bool(latest and (latest.first_audio_at or 0) > self._live_since))

    def _announce(self, turn: UserTurn) -> None:
        turn.is_announced = True
        self._state.outbox.send(
            "input_audio_buffer.speech_started", item_id=turn.item.id, audio_start_ms=turn.start_ms
        )

    def _open_turn(self, start_ms: int) -> UserTurn:
        if not self._responder.is_answering:
            self._responder.history.prefill()
        return UserTurn(self._state, self._buffer, start_ms)

    def _resume(self) -> None:
        if self._turn:
            self._responder.discard_draft()
            self._turn.resume()

    def _abandon_turn(self) -> None:
        if self._turn:
            self._responder.discard_draft()
            self._turn.abandon()
            self._turn = None

    def _end_turn(self, end_ms: int, detection: TurnDetection, is_silent: bool = False) -> None:
        if not (turn := self._turn):
            return
        try:
            self._commit(turn, end_ms)
        except OmnibusError as error:
            self._abandon_turn()
            self._state.outbox.send_error(error)
        else:
            if self._answers(detection):
                self._responder.answer_turn(is_silent)

    def _commit(self, turn: UserTurn, end_ms: int) -> None:
        state, item = self._state, turn.item
        if turn.is_announced:
            state.outbox.send("input_audio_buffer.speech_stopped", item_id=item.id, audio_end_ms=end_ms)
        turn.end(end_ms)
        state.conversation.insert(item, None, may_truncate=bool(state.settings.retention))
        self._turn, self._last_turn_at = None, time.monotonic()
        self._buffer.drop_before(end_ms)
        previous_id = state.conversation.previous_id(item)
        state.outbox.send("input_audio_buffer.committed", item_id=item.id, previous_item_id=previous_id)
        state.conversation.announce(item, "added", "done")
        self.report(turn, end_ms)

    def _restart_idle_timer(self) -> None:
        if self._idle_timer:
            self._idle_timer.cancel()
        settings, self._last_turn_at = self._state.settings, time.monotonic()
        if (
            settings.type == "realtime"
            and (detection := settings.turn_detection)
            and detection.idle_timeout_ms
        ):
            self._idle_timer = self._state.tasks.create_task(self._time_out(detection))

    async def _time_out(self, detection: TurnDetection) -> None:
        """Commit an empty turn whenever nobody has spoken for the idle timeout."""
        seconds = (detection.idle_timeout_ms or 0) / 1000
        while True:
            now = time.monotonic()
            quiet_since = now if self._turn else max(self._last_turn_at, self._responder.quiet_since)
            if (left := quiet_since + seconds - now) > 0:
                await asyncio.sleep(min(left, seconds))
                continue
            # The audio after this position may yet start a turn, so it stays.
            end_ms = self._buffer.start_ms
            self._turn, self._last_turn_at = self._open_turn(end_ms), now
            self._state.outbox.send(
                "input_audio_buffer.timeout_triggered",
                item_id=self._turn.item.id,
                audio_start_ms=max(self._buffer.end_ms - round(1000 * seconds), 0),
                audio_end_ms=self._buffer.end_ms,
            )
            self._end_turn(end_ms, detection, is_silent=True)

    def _answers(self, detection: TurnDetection) -> bool:
        return detection.create_response and self._state.settings.type == "realtime"

    def _stop_detection(self) -> None:
        """The next job starts from the buffer's start."""
        if self._detection:
            self._detection.cancel()
            self._detection = None
