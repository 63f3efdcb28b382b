"""Implements the JetStream queue that orders the waiting requests of all replicas on a subject.

A full worker keeps a request, and queues only a ticket, which holds the request's control subject. A worker
with capacity pulls the oldest ticket and claims the request on that subject. The worker that has the request
hands it over at most once.
"""

import asyncio
import logging
from collections.abc import Callable
from contextlib import suppress

from nats.aio.msg import Msg
from nats.js import JetStreamContext, api
from nats.js.errors import NotFoundError

from nats import errors
from omnibus.client import Client
from omnibus.errors import OmnibusError
from omnibus.protocol.subjects import is_job_subject
from omnibus_services.runtime.admission import Admission, AdmissionSlot
from omnibus_services.runtime.handover import CLAIM, IncomingRequest, read_handover

_PULL_SECONDS = 3  # A pull that the broker has lost is renewed after this long.
_RETRY_SECONDS = 1
# An admission slot is reserved for only this long, since the claimed request's worker may be frozen.
_CLAIM_SECONDS = 0.05
_FAILURES = (errors.Error, TimeoutError, OmnibusError)

log = logging.getLogger(__name__)


class TicketQueue:
    def __init__(
        self,
        client: Client,
        subject: str,
        admission: Admission,
        serve: Callable[[IncomingRequest, AdmissionSlot], None],
    ) -> None:
        self._broker = client.broker
        self._namespace = client.namespace
        self._stream = f"{client.namespace}-queue"
        _, _, stage, model = subject.split(".")
        self._subject = f"{client.namespace}.queue.{stage}.{model}"
        self._consumer = f"{stage}_{model}"[:200]
        self._admission = admission
        self._serve = serve
        self._reserved: AdmissionSlot | None = None
        self._claim_answered = asyncio.Event()
        self._offers: set[asyncio.Task[None]] = set()

    async def start(self) -> None:
        self._inbox = self._broker.new_inbox()
        self._handovers = await self._broker.subscribe(self._inbox, self._on_claim_reply)
        self._pull_task = asyncio.create_task(self._pull_loop())

    async def stop(self) -> None:
        """Stop pulling tickets, but still receive the requests that were already claimed."""
        self._pull_task.cancel()
        await asyncio.sleep(_CLAIM_SECONDS)
        await self._broker.drain(self._handovers)

    def offer(self, slot: AdmissionSlot) -> Callable[[], None]:
        """Queue a ticket for a waiting request, and return a function that withdraws it."""
        withdrawn = asyncio.Event()
        task = asyncio.create_task(self._offer(slot, withdrawn))
        self._offers.add(task)
        task.add_done_callback(self._offers.discard)
        return withdrawn.set

    async def _offer(self, slot: AdmissionSlot, withdrawn: asyncio.Event) -> None:
        while not withdrawn.is_set():
            with suppress(*_FAILURES):
                ticket = await self._broker.jetstream().publish(self._subject, slot.control.encode())
                slot.has_ticket = True
                await withdrawn.wait()
                if not slot.ticket_taken:
                    await self._broker.jetstream().delete_msg(self._stream, ticket.seq)
            with suppress(TimeoutError):
                await asyncio.wait_for(withdrawn.wait(), _RETRY_SECONDS)

    @property
    def _is_stopping(self) -> bool:
        """Return whether the loops must end. They poll this, since nats-py can swallow a cancellation."""
        return bool(self._pull_task.cancelling()) or self._broker.closed

    async def _pull_loop(self) -> None:
        failures = 0
        while not self._is_stopping:
            try:
                jetstream = self._broker.jetstream()
                await self._ensure_queue(jetstream)
                failures = 0
                await self._pull(jetstream)
            except _FAILURES as error:
                if (failures := failures + 1) == 15 and self._broker.connected:
                    log.warning("No shared queue, so held requests stay with this worker: %r", error)
                await asyncio.sleep(_RETRY_SECONDS)

    async def _ensure_queue(self, jetstream: JetStreamContext) -> None:
        """Create the stream and the consumer unless they exist. A restart of the broker loses both."""
        try:
            await jetstream.stream_info(self._stream)
        except NotFoundError:
            await jetstream.add_stream(
                name=self._stream,
                subjects=[f"{self._namespace}.queue.>"],
                retention=api.RetentionPolicy.WORK_QUEUE,
                storage=api.StorageType.MEMORY,
                num_replicas=self._broker.replicas,
                # The limit is per subject, so that one model's backlog blocks no other model.
                max_msgs_per_subject=10_000,
                discard=api.DiscardPolicy.NEW,
                discard_new_per_subject=True,
                max_age=3600,
            )
        try:
            await jetstream.consumer_info(self._stream, self._consumer)
        except NotFoundError:
            await jetstream.add_consumer(
                self._stream, durable_name=self._consumer, filter_subject=self._subject, ack_wait=1
            )

    async def _pull(self, jetstream: JetStreamContext) -> None:
        queue = await jetstream.pull_subscribe_bind(
            self._consumer, self._stream, self._broker.new_inbox().encode()
        )
        try:
            while not self._is_stopping:
                await self._admission.has_capacity.wait()
                try:
                    (ticket,) = await queue.fetch(1, _PULL_SECONDS)
                except TimeoutError:  # A queue that no longer exists also times out.
                    await jetstream.consumer_info(self._stream, self._consumer)
                else:
                    await self._handle_ticket(ticket)
        finally:
            with suppress(errors.Error):
                await queue.unsubscribe()

    async def _handle_ticket(self, ticket: Msg) -> None:
        if not self._admission.has_capacity.is_set():  # A new request has taken the free slot.
            return await ticket.nak()
        control = ticket.data.decode(errors="replace")
        if local := self._admission.waiting.get(control):
            local.ticket_taken = True
            self._admission.admit(local)
        elif is_job_subject(self._namespace, control):
            await self._claim(control)
        await ticket.ack()

    async def _claim(self, control: str) -> None:
        self._reserved = AdmissionSlot(control)
        self._admission.admit(self._reserved)
        self._claim_answered.clear()
        try:
            await self._broker.publish(control, CLAIM, self._inbox)
            with suppress(TimeoutError):
                await asyncio.wait_for(self._claim_answered.wait(), _CLAIM_SECONDS)
        finally:
            if unused := self._reserved:
                self._reserved = None
                self._admission.leave(unused)

    async def _on_claim_reply(self, message: Msg) -> None:
        """Serve the request that was handed over, even if it comes late."""
        self._claim_answered.set()
        if incoming := read_handover(self._namespace, message):
            slot = AdmissionSlot(incoming.control)
            if self._reserved and self._reserved.control == incoming.control:
                slot, self._reserved = self._reserved, None
            self._serve(incoming, slot)
