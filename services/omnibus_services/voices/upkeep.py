"""Checks and sweeps the voice store, for as long as the `voices` service runs."""

import asyncio
import logging

from omnibus import OmnibusError
from omnibus.transport.broker import Broker
from omnibus.voice_bucket import StoreError, StoreStuckError, StoreUnavailableError
from omnibus.voice_store import StoreState, VoiceStore

SWEEP_SECONDS = 300
_CHECK_SECONDS = 1
_STUCK_CHECK_SECONDS = 30  # Each check of a stuck store ties up a connection in the broker.
_POLL_SECONDS = 0.25

log = logging.getLogger(__name__)


class StoreUpkeep:
    def __init__(self, store: VoiceStore, broker: Broker) -> None:
        self.state = StoreState().model_dump()  # The service's card shares this, so it is always current.
        self._store = store
        self._broker = broker

    async def run(self) -> None:
        await self._wait(0, self._broker.outages)
        await asyncio.gather(self._check_periodically(), self._sweep_periodically())

    async def _check_periodically(self) -> None:
        while True:
            outages, failure = self._broker.outages, None
            try:
                await self._store.check()
            except StoreUnavailableError:  # A stack may run without JetStream, and so without uploads.
                pass
            except StoreError as error:
                failure = error
            except OmnibusError:  # The broker itself is away, which its callers see for themselves.
                pass
            self._report(failure if outages == self._broker.outages else None)
            await self._wait(_STUCK_CHECK_SECONDS if self.state["stuck"] else _CHECK_SECONDS, outages)

    def _report(self, failure: StoreError | None) -> None:
        problem = failure.message if failure else None
        if problem != self.state["problem"]:
            log.warning("%s", problem or "The broker keeps voices again.")
        self.state.update(StoreState(problem=problem, stuck=isinstance(failure, StoreStuckError)))

    async def _sweep_periodically(self) -> None:
        """Sweep after each outage too, since a killed broker can bring back deleted values."""
        while True:
            outages = self._broker.outages
            try:
                await self._store.prepare()
                # This warms the cache, so that `list` has little left to read.
                await self._store.manifests()
                await self._store.sweep()
            except OmnibusError as error:
                log.warning("%s", error)
            await self._wait(SWEEP_SECONDS, outages)

    async def _wait(self, seconds: float, outages: int) -> None:
        """Wait that long, or until the broker has had more than that many outages, and until it is back."""
        while not self._broker.connected or (seconds > 0 and self._broker.outages == outages):
            await asyncio.sleep(_POLL_SECONDS)
            seconds -= _POLL_SECONDS
