"""Buffers an LLM's streamed text into pieces for text-to-speech."""

import asyncio
from collections.abc import AsyncIterator

from omnibus.marks import END_OF_SENTENCE
from omnibus.text import TextSplitter

# A TTS worker gives up on a caller who sends nothing for a minute.
_KEEP_ALIVE_SECONDS = 15


class SentenceBuffer:
    """Yields a clause first, so that speech starts early, and then sentences, which sound best."""

    def __init__(self) -> None:
        # This is set at the first piece, or when it is clear that there will be none.
        self.ready = asyncio.Event()
        self.is_empty = True
        self._splitter = TextSplitter("clause")
        self._pieces: asyncio.Queue[str | None] = asyncio.Queue()

    def add(self, text: str) -> None:
        self._splitter.add(text)
        while piece := self._splitter.take():
            self._splitter.granularity = "sentence"
            self._pieces.put_nowait(piece + END_OF_SENTENCE)
            self.is_empty = False
            self.ready.set()

    def finish(self) -> None:
        """Flush the remaining text, whether or not it ends in punctuation."""
        self._splitter.complete = True
        self.add("")
        self._pieces.put_nowait(None)
        self.ready.set()

    async def pieces(self) -> AsyncIterator[str]:
        while True:
            try:
                async with asyncio.timeout(_KEEP_ALIVE_SECONDS):
                    piece = await self._pieces.get()
            except TimeoutError:
                piece = ""
            if piece is None:
                return
            yield piece
