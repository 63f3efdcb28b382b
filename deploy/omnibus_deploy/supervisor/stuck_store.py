"""Restarts the broker of `omnibus serve` when its store of voices is stuck, since nothing else revives it.

The `voices` service checks for room before each write, so this takes a disk that fills at that very moment.
"""

import asyncio
import logging
import time
from contextlib import suppress

from omnibus import Card, Client, OmnibusError
from omnibus.voice_store import StoreState
from omnibus_deploy.supervisor.process import Child

_POLL_SECONDS = 2
_DISCOVERY_SECONDS = 0.5  # A busy worker may be slow to answer, and must not be overlooked.
# A restart fails every request under way, so it waits this long for a moment without any.
_IDLE_WAIT_SECONDS = 600

log = logging.getLogger(__name__)


async def restart_when_stuck(broker: Child, client: Client) -> None:
    while True:
        await asyncio.sleep(_POLL_SECONDS)
        with suppress(OmnibusError):  # The broker is starting.
            async with client:
                await _wait_until_restart_is_due(client)
                log.warning("The broker's store of voices is stuck; killing the broker.")
                broker.kill()  # A stuck store would block an orderly stop.


async def _wait_until_restart_is_due(client: Client) -> None:
    working_at = time.monotonic()
    while True:
        cards = await client.discover(_DISCOVERY_SECONDS)
        if not StoreState.from_cards(cards).stuck:
            working_at = time.monotonic()
        elif not any(map(_is_busy, cards)) or time.monotonic() > working_at + _IDLE_WAIT_SECONDS:
            return
        await asyncio.sleep(_POLL_SECONDS)


def _is_busy(card: Card) -> bool:
    return card.is_model and card.load.running + card.load.queued + card.load.paused > 0
