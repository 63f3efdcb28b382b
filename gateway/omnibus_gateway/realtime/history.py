"""Keeps the conversation within the thinker's context, and in its prefix cache."""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress
from typing import Any, Literal

from omnibus import Frame, OmnibusError, Usage
from omnibus_gateway.realtime.conversation import oldest_turns, prompt_size
from omnibus_gateway.realtime.items import Item, Message, Part, parts_of, wait_for_transcripts
from omnibus_gateway.realtime.settings import Settings
from omnibus_gateway.realtime.state import SessionState

# The next turn and its answer get this much of the context, and at most a quarter.
_SPARE_TOKENS = 1024
_KEPT_AFTER_OVERFLOW = 0.5


class LeftOut(Frame):
    """The answer that follows was written without these items, which did not fit the context."""

    type: Literal["left_out"] = "left_out"
    item_ids: set[str]


class History:
    def __init__(self, state: SessionState) -> None:
        self._state = state
        self._cached = self._prefix()  # The thinker has most likely kept this much.
        self._prefilling: asyncio.Task[None] | None = None

    async def answer(self, settings: Settings, items: list[Item]) -> AsyncGenerator[Frame, None]:
        """Yield the model's answer to the items. If they overflow its context, leave out the oldest."""
        await wait_for_transcripts(items)
        for part in parts_of(items[-1:]):
            if part.error and not part.file:
                raise part.error
        if self._prefilling:  # Two requests at once would each prefill the same tokens.
            await asyncio.wait([self._prefilling])
        # A response with a prompt of its own must not take the conversation's place in the cache.
        conversation, own = self._state.conversation, self._state.settings
        is_own = settings.instructions == own.instructions and items[:1] == conversation.items[:1]
        conversation_id, left_out = conversation.id if is_own else None, set[str]()
        while True:
            try:
                async with aclosing(self._state.models.chat(settings, items, conversation_id)) as frames:
                    async for frame in frames:
                        if left_out:  # Only a prompt that has been accepted may cost the history anything.
                            yield LeftOut(item_ids=left_out)
                            left_out = set()
                        yield frame
                return
            except OmnibusError as error:
                dropped = set(oldest_turns(items, _KEPT_AFTER_OVERFLOW))
                if not (settings.retention and dropped and _is_overflow(error)):
                    raise
            left_out |= {item.id for item in dropped}
            items = [item for item in items if item not in dropped]

    def record_answer(self, settings: Settings, usage: Usage) -> None:
        """Cut the history once it nears the context, so that the cost falls within the answer's playback."""
        self._cached = self._prefix()
        items = self._state.conversation.items
        if not (settings.retention and usage.input_tokens and (size := prompt_size(items))):
            return
        total = usage.input_tokens + (usage.output_tokens or 0)
        fixed_size = len(settings.instructions) + sum(len(tool.model_dump_json()) for tool in settings.tools)
        tokens = total * size / (size + fixed_size)
        room = settings.retention.token_limits.post_instructions or float("inf")
        # On a CPU every token of history slows the next answer's first words.
        if settings.truncation == "auto" and settings.speaks:
            room = self._thinker.get("fast_context") or room
        if context := self._thinker.get("context"):
            room = min(room, context - min(_SPARE_TOKENS, context // 4) - (total - tokens))
        if tokens > room:
            kept = settings.retention.retention_ratio * room / tokens
            self._state.conversation.remove(oldest_turns(items, kept))
            self.prefill()

    def prefill(self) -> None:
        """Have a local thinker read what has changed since its last answer, ahead of the next turn."""
        is_busy = self._prefilling and not self._prefilling.done()
        if self._thinker and not is_busy and self._cached != self._prefix():
            self._cached = self._prefix()
            self._prefilling = self._state.start_work(self._prefill(list(self._state.conversation.items)))

    async def _prefill(self, items: list[Item]) -> None:
        settings = self._state.settings.model_copy(
            update={"max_output_tokens": 1, "output_modalities": ["text"]}
        )
        next_turn = Message(role="user", content=[Part("input_text", ".")])
        with suppress(OmnibusError):  # The next answer meets the same failure, and reports it.
            frames = self._state.models.chat(settings, [*items, next_turn], self._state.conversation.id)
            async with aclosing(frames):
                await anext(frames)

    @property
    def _thinker(self) -> dict[str, Any]:
        model = self._state.models.known(self._state.settings)
        return model.thinker if model else {}

    def _prefix(self) -> tuple[object, ...]:
        settings = self._state.settings
        return settings.instructions, settings.tools, *self._state.conversation.items


def _is_overflow(error: OmnibusError) -> bool:
    """Servers share no code for this, but Omnibus, vLLM, llama.cpp and OpenAI all name the context."""
    return error.code == "invalid_request" and "context" in error.message
