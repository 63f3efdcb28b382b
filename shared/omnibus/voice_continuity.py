"""Keeps one voice across a text that is sent as several requests."""

import asyncio
import re
from collections.abc import AsyncGenerator, Sequence
from contextlib import AbstractAsyncContextManager, AsyncExitStack, aclosing
from typing import Any

from omnibus.client import Client
from omnibus.marks import lasting_marks
from omnibus.protocol.frames import End, Frame
from omnibus.protocol.requests.speech import SpokenText


def carry_over_tags(kinds: Sequence[str], previous: str, text: str, tags: str = "") -> str:
    """Start `text` with the last tag of each kind in `previous`, unless it starts with one of that kind.

    Each kind is a regex. `tags` matches any other tags that may stand before the first word.
    """
    leading = re.match(rf"(?:\s*(?:{tags or '|'.join(kinds)}))*", text)
    lacking = (kind for kind in kinds if not (leading and re.search(kind, leading[0])))
    return "".join(tag for kind in lacking for tag in re.findall(kind, previous)[-1:]) + text


class VoiceContinuity:
    """Carries a sampled voice, and tags such as a speaker's, from a text's requests to its later ones."""

    def __init__(self) -> None:
        self.opening: list[SpokenText] = []  # This is the field of the next request.
        self._is_complete = False
        self._lock = asyncio.Lock()
        self._lasting_tags: list[str] = []
        self.previous = ""  # This is the latest request's `input`. Clear it to start another text.

    def next_input(self, text: str, allow_voice_tags: bool = False) -> str:
        """Return the next request's `input`, which repeats the tags and marks that still hold."""
        keeps_style = allow_voice_tags and not text.lower().startswith("[voice:")
        marks = lasting_marks(self.previous) if keeps_style else ""
        self.previous = marks + carry_over_tags(self._lasting_tags, self.previous, text)
        return self.previous

    def update(self, end: End) -> None:
        """Take what a request has added to the opening."""
        result = end.result or {}
        if "opening" in result:
            self.opening = [SpokenText.model_validate(spoken) for spoken in result["opening"]]
        self._lasting_tags = result.get("lasting_tags", [])
        self._is_complete = result.get("opening_complete", True)

    def speak(
        self, client: Client, model: str, text: str, **fields: Any
    ) -> AbstractAsyncContextManager[AsyncGenerator[Frame, None]]:
        """Synthesize speech as `client.speak` does. The request is sent when it is first read.

        Until the opening is complete, a request waits for the one before it to be read to its end.
        """
        return aclosing(self._speak(client, model, text, fields))

    async def _speak(
        self, client: Client, model: str, text: str, fields: dict[str, Any]
    ) -> AsyncGenerator[Frame, None]:
        async with AsyncExitStack() as turn:
            await turn.enter_async_context(self._lock)
            text = self.next_input(text, fields.get("allow_voice_tags", False))
            if self._is_complete:
                await turn.aclose()
            async with client.speak(model, text, opening=self.opening, **fields) as frames:
                async for frame in frames:
                    if isinstance(frame, End):
                        self.update(frame)
                        await turn.aclose()
                    yield frame
