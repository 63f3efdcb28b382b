"""A worker joins the broker, serves requests, and drains them before it stops."""

import asyncio
import faulthandler
import logging
import secrets
import signal
import socket
import time
from collections.abc import Collection
from contextlib import suppress
from functools import partial
from itertools import product
from pathlib import Path

from nats.aio.msg import Msg
from nats.aio.subscription import Subscription
from prometheus_client import generate_latest

from omnibus.client import Client
from omnibus.errors import OmnibusError, SetupError
from omnibus.protocol import wire
from omnibus.protocol.cards import Card, StackInfo
from omnibus.protocol.subjects import is_inbox, metrics_subject, new_job_subject, run_subject
from omnibus.protocol.wire import DRAIN_SECONDS
from omnibus_services.runtime.admission import Admission, AdmissionSlot
from omnibus_services.runtime.discovery import advertise
from omnibus_services.runtime.handover import IncomingRequest
from omnibus_services.runtime.health import heartbeat_file
from omnibus_services.runtime.metrics import REGISTRY, StageMetrics
from omnibus_services.runtime.replicas import Replicas
from omnibus_services.runtime.service import Service
from omnibus_services.runtime.session import Endpoint, Session
from omnibus_services.runtime.tickets import TicketQueue
from omnibus_services.runtime.usage import UsageMeter
from omnibus_services.runtime.watchdog import wait_for_hang

DEFAULT_MAX_QUEUE = 64
_CLEAN_UP_SECONDS = 0.5  # An abandoned job has this long to return from its call.
_EXIT_SECONDS = 10

log = logging.getLogger(__name__)


class Worker:
    def __init__(
        self,
        client: Client,
        services: Collection[tuple[str, Service]],
        max_jobs: int | None = None,
        max_queue: int | None = None,
        stack: StackInfo | None = None,
    ) -> None:
        """Serve each named service on its own subject. The services share the admission slots."""
        self._client = client
        self._broker = client.broker
        self._admission = Admission(
            max_jobs or min(service.max_jobs for _, service in services),
            DEFAULT_MAX_QUEUE if max_queue is None else max_queue,
        )
        self._id = f"{socket.gethostname()}-{secrets.token_hex(3)}"
        self._cards: list[Card] = []
        self._endpoints: dict[str, Endpoint] = {}
        for name, service in services:
            subject, metrics = (
                run_subject(client.namespace, service.stage, name),
                StageMetrics(name, service.stage),
            )
            card = Card(
                id=secrets.token_hex(8),
                worker=self._id,
                stage=service.stage,
                name=name,
                subject=subject,
                started=int(time.time()),
                capabilities=service.capabilities,
                stack=stack or StackInfo(),
                # The load and the statistics are shared objects, so the card is always current.
                load=self._admission.load,
                record=metrics.stats,
            )
            self._cards.append(card)
            serve = partial(self._serve, subject)
            self._endpoints[subject] = Endpoint(
                self._broker,
                service,
                self._admission,
                TicketQueue(client, subject, self._admission, serve),
                Replicas(client, card, self._admission, serve),
                metrics,
            )
        self._sessions: dict[asyncio.Task[None], Session] = {}
        self._used_at = time.monotonic()
        self._meter = UsageMeter()
        self._stopping = asyncio.Event()
        self._terminated = asyncio.Event()  # The requests have `DRAIN_SECONDS` from then on.
        self._abandoned = asyncio.Event()  # The worker stops without finishing its requests.

    async def run(self, health_file: Path | None = None) -> None:
        """Serve until SIGTERM or SIGINT, then finish the accepted requests. A second signal aborts them.

        SIGUSR1 does as SIGTERM does, but the requests may take as long as they need.
        """
        await self._broker.connect_when_up()
        self._broker.on_outage = self._on_outage
        watchdog = asyncio.create_task(self._stop_if_hung())
        try:
            await self._check_subject_conflicts()
            for number in (signal.SIGTERM, signal.SIGINT):
                asyncio.get_running_loop().add_signal_handler(number, self._on_signal)
            asyncio.get_running_loop().add_signal_handler(signal.SIGUSR1, self._stopping.set)
            async with heartbeat_file(health_file, " ".join(card.id for card in self._cards)):
                await self._serve_until_stopped()
        finally:
            watchdog.cancel()
            await self._broker.close()
        if watchdog.done() and not watchdog.cancelled():
            faulthandler.dump_traceback_later(_EXIT_SECONDS, exit=True)  # The call may block a normal exit.
            raise SetupError(f"{watchdog.result()} The worker has stopped, so that a new one can replace it.")

    async def _stop_if_hung(self) -> str:
        problem = await wait_for_hang()
        faulthandler.dump_traceback()  # This shows where the call is, and none of its data.
        for event in (self._stopping, self._terminated, self._abandoned):
            event.set()
        return problem

    async def _serve_until_stopped(self) -> None:
        namespace = self._client.namespace
        requests, discovery = [], []
        await self._broker.subscribe(metrics_subject(namespace), self._send_metrics)
        for card in self._cards:
            await self._endpoints[card.subject].replicas.start()
            requests.append(await self._broker.subscribe(card.subject, self._on_request, queue=namespace))
            discovery += await advertise(self._broker, namespace, card, self._update_usage)
            await self._endpoints[card.subject].tickets.start()
        log.info("Serving on %s", ", ".join(self._endpoints))
        await self._stopping.wait()
        if self._broker.closed:
            raise self._broker.unavailable()
        for subscription in discovery:
            await self._broker.unsubscribe(subscription)
        await self._drain(requests)

    def _update_usage(self, card: Card) -> None:
        card.usage = self._meter.measure(idle=0 if self._sessions else time.monotonic() - self._used_at)

    async def _check_subject_conflicts(self) -> None:
        for other, ours in product(await self._client.discover(), self._cards):
            if other.subject == ours.subject and other.name != ours.name:
                raise SetupError(
                    f"{other.name!r} is already served on {other.subject}, which {ours.name!r} "
                    "would share. Choose another --served-model-name."
                )

    async def _on_request(self, message: Msg) -> None:
        if is_inbox(message.reply):
            control = new_job_subject(self._client.namespace)
            incoming = IncomingRequest(request=message.data, inbox=message.reply, control=control)
            self._serve(message.subject, incoming, AdmissionSlot(control))

    def _serve(self, subject: str, incoming: IncomingRequest, slot: AdmissionSlot) -> None:
        session = Session(self._endpoints[subject], incoming, slot)
        task = asyncio.create_task(session.serve())
        self._sessions[task] = session
        task.add_done_callback(self._on_session_end)

    def _on_session_end(self, task: asyncio.Task[None]) -> None:
        del self._sessions[task]
        self._used_at = time.monotonic()

    async def _send_metrics(self, message: Msg) -> None:
        if is_inbox(message.reply):
            text = await asyncio.to_thread(generate_latest, REGISTRY)
            await self._broker.publish(message.reply, wire.pack({"worker": self._id, "text": text.decode()}))

    def _on_outage(self) -> None:
        # Frames are lost silently during an outage, so no job may outlive one.
        self._stop_jobs(self._broker.unavailable())
        if self._broker.closed:
            self._stopping.set()

    def _on_signal(self) -> None:
        if self._terminated.is_set():
            self._abandoned.set()
        self._terminated.set()
        self._stopping.set()

    async def _drain(self, requests: list[Subscription]) -> None:
        await asyncio.gather(
            *map(self._broker.drain, requests),
            *(endpoint.tickets.stop() for endpoint in self._endpoints.values()),
            *(endpoint.replicas.stop() for endpoint in self._endpoints.values()),
        )
        for session in self._sessions.values():
            if session.is_live:
                session.stop(_shut_down())
        if self._sessions:
            log.info("Finishing %d requests before stopping.", len(self._sessions))
            abandoning = asyncio.create_task(self._abandon_jobs_when_due())
            await asyncio.wait(self._sessions)
            abandoning.cancel()

    async def _abandon_jobs_when_due(self) -> None:
        await self._terminated.wait()
        with suppress(TimeoutError):
            await asyncio.wait_for(self._abandoned.wait(), DRAIN_SECONDS)
        self._stop_jobs(_shut_down())
        await asyncio.sleep(_CLEAN_UP_SECONDS)
        for session in self._sessions.values():
            session.skip_clean_up()

    def _stop_jobs(self, reason: OmnibusError) -> None:
        for session in self._sessions.values():
            session.stop(reason)


def _shut_down() -> OmnibusError:
    return OmnibusError("worker_lost", "The worker was shut down before it had finished.")
