"""Tells whether one of OpenAI's voice names stands for an upload, even while the voice store is failing."""

import asyncio

from omnibus import OmnibusError
from omnibus.protocol.requests.voices import fold_name
from omnibus.voice_bucket import StoreUnavailableError
from omnibus.voice_store import VoiceStore

_LOOKUP_SECONDS = 0.5
_RETRY_SECONDS = 0.25


class OpenAINamedUploads:
    """Most requests with such a name need no upload, so a failing store must not fail or delay them."""

    def __init__(self, store: VoiceStore, names: set[str]) -> None:
        self._store = store
        self._known = dict.fromkeys(names, False)
        self._retrying: asyncio.Task[None] | None = None

    async def has(self, name: str) -> bool:
        """Ask the store. From a failure until the store answers again, give its last answer."""
        if not self._retrying or self._retrying.done():
            try:
                async with asyncio.timeout(_LOOKUP_SECONDS):
                    await self._look_up(name)
            except (OmnibusError, TimeoutError):
                if not self._retrying or self._retrying.done():
                    self._retrying = asyncio.create_task(self._retry(name))
        return self._known.get(fold_name(name), False)

    def remember(self, name: str, exists: bool) -> None:
        if fold_name(name) in self._known:
            self._known[fold_name(name)] = exists

    async def _look_up(self, name: str) -> None:
        try:
            self.remember(name, await self._store.find(name) is not None)
        except StoreUnavailableError:  # A broker without JetStream has no uploads.
            self.remember(name, exists=False)

    async def _retry(self, name: str) -> None:
        while True:
            try:
                return await self._look_up(name)
            except OmnibusError:
                await asyncio.sleep(_RETRY_SECONDS)
