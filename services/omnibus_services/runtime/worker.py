"""A worker's life on the broker: join, serve, drain."""

import asyncio
import logging
import secrets
import signal
import time
from collections.abc import Collection
from itertools import product

from nats.aio.msg import Msg
from nats.aio.subscription import Subscription

from omnibus.cards import Card
from omnibus.client import Client
from omnibus.errors import OmnibusError, SetupError
from omnibus.subjects import is_inbox, new_job_subject, run_subject
from omnibus.wire import DRAIN_SECONDS
from omnibus_services.runtime.admission import Admission
from omnibus_services.runtime.discovery import advertise
from omnibus_services.runtime.service import Service
from omnibus_services.runtime.session import Session

DEFAULT_MAX_QUEUE = 64

log = logging.getLogger(__name__)


class Worker:
    def __init__(
        self,
        client: Client,
        services: Collection[tuple[str, Service]],
        max_jobs: int | None = None,
        max_queue: int | None = None,
    ) -> None:
        """Each service is served under its name, on a subject of its own. They share the slots."""
        self._client = client
        self._broker = client.broker
        self._admission = Admission(
            max_jobs or min(service.max_jobs for _, service in services),
            DEFAULT_MAX_QUEUE if max_queue is None else max_queue,
        )
        self._cards = [
            Card(
                id=secrets.token_hex(8),
                stage=service.stage,
                name=name,
                subject=run_subject(client.namespace, service.stage, name),
                started=int(time.time()),
                capabilities=service.capabilities,
                load=self._admission.load,  # shared, so the card is always current
            )
            for name, service in services
        ]
        self._services = {
            card.subject: service for card, (_, service) in zip(self._cards, services, strict=True)
        }
        self._sessions: dict[asyncio.Task[None], Session] = {}
        self._stopping = asyncio.Event()

    async def run(self) -> None:
        """Serve until SIGTERM or SIGINT, then finish what was accepted. A second signal cuts that short."""
        await self._broker.connect_when_up()
        self._broker.on_outage = self._on_outage
        try:
            await self._check_subjects_are_ours()
            for number in (signal.SIGTERM, signal.SIGINT):
                asyncio.get_running_loop().add_signal_handler(number, self._on_signal)
            namespace = self._client.namespace
            requests, discovery = [], []
            for card in self._cards:
                requests.append(await self._broker.subscribe(card.subject, self._on_request, queue=namespace))
                discovery += await advertise(self._broker, namespace, card)
            log.info("Serving on %s", ", ".join(self._services))
            await self._stopping.wait()
            if self._broker.closed:
                raise self._broker.unavailable()
            for subscription in discovery:
                await self._broker.unsubscribe(subscription)
            await self._drain(requests)
        finally:
            await self._broker.close()

    async def _check_subjects_are_ours(self) -> None:
        for other, ours in product(await self._client.discover(), self._cards):
            if other.subject == ours.subject and other.name != ours.name:
                raise SetupError(
                    f"{other.name!r} is already served on {other.subject}, which {ours.name!r} "
                    "would share. Choose another --served-model-name."
                )

    async def _on_request(self, message: Msg) -> None:
        if not is_inbox(message.reply):
            return
        control = new_job_subject(self._client.namespace)
        session = Session(
            self._broker, message.reply, control, self._services[message.subject], self._admission
        )
        task = asyncio.create_task(session.serve(message.data))
        self._sessions[task] = session
        task.add_done_callback(self._sessions.pop)

    def _on_outage(self) -> None:
        # Frames are lost silently while the broker is away, so no job outlives an outage.
        self._stop_jobs(self._broker.unavailable())
        if self._broker.closed:
            self._stopping.set()

    def _on_signal(self) -> None:
        if self._stopping.is_set():
            self._abandon_jobs()
        self._stopping.set()

    async def _drain(self, requests: list[Subscription]) -> None:
        await asyncio.gather(*map(self._broker.drain, requests))
        if self._sessions:
            log.info("Finishing %d requests before stopping.", len(self._sessions))
            asyncio.get_running_loop().call_later(DRAIN_SECONDS, self._abandon_jobs)
            await asyncio.wait(self._sessions)

    def _abandon_jobs(self) -> None:
        self._stop_jobs(OmnibusError("worker_lost", "The worker was shut down before it had finished."))

    def _stop_jobs(self, reason: OmnibusError) -> None:
        for session in self._sessions.values():
            session.stop(reason)
