"""Restarts the broker of `omnibus serve` when its store of voices is stuck, since nothing else revives it.

The `voices` service checks for room before each write, so this takes a disk that fills at that very moment.
"""

import asyncio
import logging
from contextlib import suppress

from omnibus import Client, OmnibusError
from omnibus.voice_store import StoreState
from omnibus_deploy.supervisor.process import Child

_POLL_SECONDS = 2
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
                if broker._process:
                    with suppress(ProcessLookupError):
                        broker._process.kill()  # A stuck store would block an orderly stop.


async def _wait_until_restart_is_due(client: Client) -> None:
    stuck_seconds = 0
    while True:
        cards = await client.discover()
        stuck_seconds = stuck_seconds + _POLL_SECONDS if StoreState.from_cards(cards).stuck else 0
        busy = any(card.load.running or card.load.queued for card in cards if card.is_model)
        if stuck_seconds > (_IDLE_WAIT_SECONDS if busy else 0):
            return
        await asyncio.sleep(_POLL_SECONDS)
