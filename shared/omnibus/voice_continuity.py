"""Keeps one voice across a text that is sent as several requests."""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import AbstractAsyncContextManager, AsyncExitStack, aclosing
from typing import Any

from omnibus.client import Client
from omnibus.protocol.frames import End, Frame
from omnibus.protocol.requests.speech import SpokenText


class VoiceContinuity:
    """Carries the frames of a text's first requests to its later ones, for a model that samples its voice."""

    def __init__(self) -> None:
        self.opening: list[SpokenText] = []  # This is the field of the next request.
        self._is_complete = False
        self._lock = asyncio.Lock()

    def update(self, end: End) -> None:
        """Take what a request has added to the opening."""
        result = end.result or {}
        if "opening" in result:
            self.opening = [SpokenText.model_validate(spoken) for spoken in result["opening"]]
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
            if self._is_complete:
                await turn.aclose()
            async with client.speak(model, text, opening=self.opening, **fields) as frames:
                async for frame in frames:
                    if isinstance(frame, End):
                        self.update(frame)
                        await turn.aclose()
                    yield frame
