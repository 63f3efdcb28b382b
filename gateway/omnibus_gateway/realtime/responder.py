"""Starts and stops a session's responses."""

import asyncio
import time
from collections.abc import AsyncGenerator
from contextlib import aclosing, nullcontext
from itertools import takewhile
from typing import Any

from omnibus import End, Frame, OmnibusError
from omnibus_gateway.realtime.draft import Draft
from omnibus_gateway.realtime.events import ResponseFields
from omnibus_gateway.realtime.history import History
from omnibus_gateway.realtime.items import (
    FunctionCall,
    Item,
    Message,
    has_role,
    parts_of,
    wait_for_transcripts,
)
from omnibus_gateway.realtime.outbox import ProtocolError
from omnibus_gateway.realtime.response import Response
from omnibus_gateway.realtime.settings import Settings
from omnibus_gateway.realtime.state import SessionState

MAX_RESPONSES = 256
# A client sends all of a long text's sentences at once; the later ones need no worker yet.
_MAX_CONCURRENT_RESPONSES = 4


class Responder:
    def __init__(self, state: SessionState) -> None:
        self.history = History(state)
        self.latest: Response | None = None  # This is the latest response within the conversation.
        self._state = state
        self._active: dict[Response, asyncio.Task[None]] = {}
        self._semaphore = asyncio.Semaphore(_MAX_CONCURRENT_RESPONSES)
        self._draft: Draft | None = None
        self._waiting: asyncio.Task[None] | None = None  # This answers the last turn once it is transcribed.
        self._finished_at = 0.0

    @property
    def is_answering(self) -> bool:
        return self.latest in self._active

    @property
    def quiet_since(self) -> float:
        """Return when the last answer's playback ends, or now if the user is waiting for us or a tool."""
        items = self._state.conversation.items
        if self.is_answering or self._waiting or (items and isinstance(items[-1], FunctionCall)):
            return time.monotonic()
        return max(self._finished_at, (self.latest and self.latest.playback.underrun_at) or 0.0)

    def check_room(self) -> None:
        if len(self._active) >= MAX_RESPONSES:
            raise OmnibusError(
                "overloaded", f"At most {MAX_RESPONSES} responses may be under way on one socket."
            )
        self._state.backlog.check_room()

    def read_aloud(self, settings: Settings, text: str, metadata: dict[str, Any] | None, size: int) -> None:
        response = Response(self._state.outbox, settings, None, metadata)
        self._start(response, self._state.models.read_aloud(settings, text), size)

    def create(self, settings: Settings, fields: ResponseFields, items: list[Item], size: int) -> None:
        """Start a response that the client has asked for."""
        if fields.conversation == "none":
            response = Response(self._state.outbox, settings, None, fields.metadata)
            return self._start(response, self.history.answer(settings, items), size)
        if self.is_answering:
            message = "Conversation already has an active response. Wait for response.done, or cancel it."
            raise ProtocolError("conversation_already_has_active_response", message)
        self._stop_waiting()
        self.discard_draft()
        self.latest = Response(self._state.outbox, settings, self._state.conversation, fields.metadata)
        self.latest.reads_history = fields.input is None
        self._start(self.latest, self.history.answer(settings, items), size)

    def start_draft(self, turn: Item) -> None:
        """Begin the answer to a turn that may not be over."""
        self.discard_draft()
        if not self.is_answering:
            settings, items = self._state.settings, [*self._state.conversation.items, turn]
            self._draft = Draft(settings, items, self._answer_if_heard(settings, items), self._state.tasks)

    def discard_draft(self) -> None:
        if self._draft:
            self._draft.discard()
            self._draft = None

    def answer_turn(self, even_if_silent: bool = False) -> None:
        self._stop_waiting()
        self._waiting = self._state.start_work(self._answer_turn(even_if_silent))

    def interrupt(self, was_playing: bool) -> None:
        """Stop for the user's speech. An answer that has been sent whole is cut only if it `was_playing`."""
        self._stop_waiting()
        self.discard_draft()
        if self.latest and (self.is_answering or was_playing):
            self.latest.stop_playback()
            self._cancel(self.latest, "turn_detected")

    def truncate(self, answer: Message, seconds: float) -> None:
        """Note where the client stopped playing an answer."""
        answer.truncate(seconds)
        self.discard_draft()  # It was written for other words.

    def cancel(self, response_id: Any) -> None:
        """Cancel a response. With no id, that is the conversation's, or else every one."""
        if response_id is None:
            response_id = self.latest.id if self.latest and self.is_answering else None
        if not (chosen := [response for response in self._active if response_id in (None, response.id)]):
            message = (
                "Cancellation failed: there is no such response under way."  # LiveKit matches its start.
            )
            raise ProtocolError("response_cancel_not_active", message, "response_id")
        for response in chosen:
            self._cancel(response, "client_cancelled")

    def _cancel(self, response: Response, reason: str) -> None:
        if task := self._active.get(response):
            task.cancel()
            response.cancel(reason)
            self._forget(response)

    def _stop_waiting(self) -> None:
        if self._waiting:
            self._waiting.cancel()
            self._waiting = None

    async def _answer_turn(self, even_if_silent: bool) -> None:
        state = self._state
        is_due = even_if_silent or await _has_speech(list(state.conversation.items))
        while is_due and self.latest and self.is_answering:
            await asyncio.wait([self._active[self.latest]])
        self._waiting = None
        settings, items, draft = state.settings, list(state.conversation.items), self._draft
        if not (is_due and draft and draft.answers(settings, items)):
            self.discard_draft()
        if is_due:
            draft, self._draft = self._draft, None
            self.latest = Response(state.outbox, settings, state.conversation)
            self._start(self.latest, draft.release() if draft else self.history.answer(settings, items))
            if draft:
                self._active[self.latest].add_done_callback(lambda _: draft.discard())

    async def _answer_if_heard(self, settings: Settings, items: list[Item]) -> AsyncGenerator[Frame, None]:
        if not await _has_speech(items):
            yield End()
            return
        async with aclosing(self.history.answer(settings, items)) as frames:
            async for frame in frames:
                yield frame

    def _start(self, response: Response, frames: AsyncGenerator[Frame, None], size: int = 0) -> None:
        self._active[response] = self._state.start_work(self._run(response, frames), size)

    async def _run(self, response: Response, frames: AsyncGenerator[Frame, None]) -> None:
        async with nullcontext() if response is self.latest else self._semaphore, aclosing(frames):
            await response.stream(frames)
            self._forget(response)

    def _forget(self, response: Response) -> None:
        del self._active[response]
        if response is self.latest:
            self._finished_at = time.monotonic()
            if response.reads_history:
                self.history.record_answer(response.settings, response.usage)


async def _has_speech(items: list[Item]) -> bool:
    """Return whether the user's unanswered turns call for a response: words, or a failure to report."""
    unanswered = list(takewhile(lambda item: has_role(item, "user"), reversed(items)))
    await wait_for_transcripts(unanswered)
    return any(part.file or part.text or part.error for part in parts_of(unanswered))
