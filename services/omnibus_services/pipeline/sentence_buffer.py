"""Speaks a text while it is being written."""

import asyncio
from collections.abc import AsyncIterator

from omnibus.text import Splitter

# A speech worker gives up on a caller who sends nothing for a minute.
_KEEP_ALIVE_SECONDS = 15


class SentenceBuffer:
    """The first piece is a clause, so that speech starts early. The rest are sentences, which sound best."""

    def __init__(self) -> None:
        self.begun = asyncio.Event()  # there is a first piece, or there will be none
        self.is_empty = True
        self._splitter = Splitter("clause")
        self._pieces: asyncio.Queue[str | None] = asyncio.Queue()

    def add(self, text: str) -> None:
        self._splitter.add(text)
        while piece := self._splitter.take():
            self._splitter.granularity = "sentence"
            self._pieces.put_nowait(f"{piece}\n\n")  # the empty line tells the worker that it is whole
            self.is_empty = False
            self.begun.set()

    def finish(self) -> None:
        """What is left is spoken too, with or without its punctuation."""
        self._splitter.complete = True
        self.add("")
        self._pieces.put_nowait(None)
        self.begun.set()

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
