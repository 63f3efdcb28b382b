"""The queue that the replicas on a subject share.

A full worker keeps a request, and queues only a ticket with its control subject. A worker with room takes
the oldest ticket and claims the request there. The holder hands it over, once.
"""

import asyncio
import logging
from collections.abc import Callable
from contextlib import suppress

from nats.aio.msg import Msg
from nats.js import JetStreamContext, api
from nats.js.errors import NotFoundError
from pydantic import BaseModel, Field, NonNegativeFloat

from nats import errors
from omnibus.client import Client
from omnibus.errors import OmnibusError, validate_fields
from omnibus.protocol import wire
from omnibus.protocol.request_ids import PATTERN, new_request_id
from omnibus.protocol.subjects import is_inbox, is_job_subject
from omnibus_services.runtime.admission import Admission, AdmissionSlot

_PULL_SECONDS = 3  # a pull that a broker has lost is renewed after this
_RETRY_SECONDS = 1
_CLAIM_SECONDS = 0.05  # how long a slot is kept for a request, whose holder may be frozen
_FAILURES = (errors.Error, TimeoutError, OmnibusError)

log = logging.getLogger(__name__)


CLAIM = wire.pack({"type": "claim"})


class Arrival(BaseModel):
    """A request as it reaches a worker, from its caller or from the replica that has held it."""

    request: bytes
    inbox: str
    control: str  # it moves with the request, so its caller notices nothing
    request_id: str = Field(default_factory=new_request_id, pattern=PATTERN)  # unless the request has one
    waited: NonNegativeFloat | None = None  # seconds, if it has moved


class Tickets:
    def __init__(
        self,
        client: Client,
        subject: str,
        admission: Admission,
        serve: Callable[[Arrival, AdmissionSlot], None],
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
        self._answered = asyncio.Event()
        self._offers: set[asyncio.Task[None]] = set()

    async def start(self) -> None:
        self._inbox = self._broker.new_inbox()
        self._handovers = await self._broker.subscribe(self._inbox, self._on_answer)
        self._pulling = asyncio.create_task(self._keep_pulling())

    async def stop(self) -> None:
        """Take no more, but receive what has been claimed."""
        self._pulling.cancel()
        await asyncio.sleep(_CLAIM_SECONDS)
        await self._broker.drain(self._handovers)

    def offer(self, place: AdmissionSlot) -> Callable[[], None]:
        """Queue a ticket for a held request. Gives the function that withdraws it."""
        over = asyncio.Event()
        task = asyncio.create_task(self._offer(place, over))
        self._offers.add(task)
        task.add_done_callback(self._offers.discard)
        return over.set

    async def _offer(self, place: AdmissionSlot, over: asyncio.Event) -> None:
        while not over.is_set():
            with suppress(*_FAILURES):
                ticket = await self._broker.jetstream().publish(self._subject, place.control.encode())
                place.has_ticket = True
                await over.wait()
                if not place.redeemed:
                    await self._broker.jetstream().delete_msg(self._stream, ticket.seq)
            with suppress(TimeoutError):
                await asyncio.wait_for(over.wait(), _RETRY_SECONDS)

    @property
    def _is_over(self) -> bool:
        """nats-py can swallow a cancellation, so the loops ask."""
        return bool(self._pulling.cancelling()) or self._broker.closed

    async def _keep_pulling(self) -> None:
        failures = 0
        while not self._is_over:
            try:
                jetstream = self._broker.jetstream()
                await self._make_queue(jetstream)
                failures = 0
                await self._pull(jetstream)
            except _FAILURES as error:
                if (failures := failures + 1) == 15 and self._broker.connected:
                    log.warning("No shared queue, so held requests stay with this worker: %r", error)
                await asyncio.sleep(_RETRY_SECONDS)

    async def _make_queue(self, jetstream: JetStreamContext) -> None:
        """It is in memory, so a restart of the broker loses it. One that exists is taken as it is."""
        try:
            await jetstream.stream_info(self._stream)
        except NotFoundError:
            await jetstream.add_stream(
                name=self._stream,
                subjects=[f"{self._namespace}.queue.>"],
                retention=api.RetentionPolicy.WORK_QUEUE,
                storage=api.StorageType.MEMORY,
                num_replicas=self._broker.replicas,
                # For each subject, so that one model's backlog refuses no other's.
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
            while not self._is_over:
                await self._admission.room.wait()
                try:
                    (ticket,) = await queue.fetch(1, _PULL_SECONDS)
                except TimeoutError:  # also what a queue that is gone looks like
                    await jetstream.consumer_info(self._stream, self._consumer)
                else:
                    await self._redeem(ticket)
        finally:
            with suppress(errors.Error):
                await queue.unsubscribe()

    async def _redeem(self, ticket: Msg) -> None:
        if not self._admission.room.is_set():  # a new request has taken the slot meanwhile
            return await ticket.nak()
        control = ticket.data.decode(errors="replace")
        if own := self._admission.held.get(control):
            own.redeemed = True
            self._admission.admit(own)
        elif is_job_subject(self._namespace, control):
            await self._claim(control)
        await ticket.ack()

    async def _claim(self, control: str) -> None:
        self._reserved = AdmissionSlot(control)
        self._admission.admit(self._reserved)
        self._answered.clear()
        try:
            await self._broker.publish(control, CLAIM, self._inbox)
            with suppress(TimeoutError):
                await asyncio.wait_for(self._answered.wait(), _CLAIM_SECONDS)
        finally:
            if unused := self._reserved:
                self._reserved = None
                self._admission.leave(unused)

    async def _on_answer(self, message: Msg) -> None:
        """An empty one is the holder's refusal, or the broker's 503. A late request is still served."""
        self._answered.set()
        with suppress(OmnibusError):
            arrival = validate_fields(Arrival, wire.unpack(message.data))
            if is_inbox(arrival.inbox) and is_job_subject(self._namespace, arrival.control):
                place = AdmissionSlot(arrival.control)
                if self._reserved and self._reserved.control == arrival.control:
                    place, self._reserved = self._reserved, None
                self._serve(arrival, place)
