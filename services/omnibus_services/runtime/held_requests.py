"""Takes the place of a worker that is unloaded: shows its cards, and holds its requests until it is back.

A held request is offered to the model's replicas, which claim it as they would a full worker's. So its
caller sees only `wait` frames, and keeps its control subject.
"""

import asyncio
import time
from collections.abc import Callable
from contextlib import nullcontext, suppress
from functools import partial
from typing import TYPE_CHECKING

from nats.aio.msg import Msg

from omnibus.client import Client
from omnibus.errors import OmnibusError, validate_fields
from omnibus.protocol import wire
from omnibus.protocol.cards import Card
from omnibus.protocol.subjects import is_inbox, model_token, new_job_subject, replicas_subject
from omnibus_services.runtime.discovery import advertise
from omnibus_services.runtime.handover import IncomingRequest
from omnibus_services.runtime.replicas import Announcement, capabilities_digest
from omnibus_services.runtime.reply_channel import ReplyChannel

if TYPE_CHECKING:
    from nats.aio.subscription import Subscription

MAX_HELD_REQUESTS, MAX_HELD_BYTES = 1024, 128 * 2**20
_OFFER_SECONDS = 0.25  # A replica that was full is asked again after this long.


class _Held:
    def __init__(self, incoming: IncomingRequest, card: Card) -> None:
        self.incoming, self.card, self.since = incoming, card, time.monotonic()
        self.outcome: asyncio.Future[OmnibusError | None] = asyncio.Future()  # None means handed over.
        self.offer_due = asyncio.Event()

    def end(self, outcome: OmnibusError | None) -> None:
        if not self.outcome.done():
            self.outcome.set_result(outcome)
            self.offer_due.set()


class HeldRequests:
    def __init__(self, client: Client, wake: Callable[[], None], update: Callable[[Card], None]) -> None:
        """`wake` is called for as long as a request waits. `update` brings a card up to date."""
        self._broker, self._namespace = client.broker, client.namespace
        self._wake, self._update = wake, update
        self._subscriptions: list[Subscription] = []
        self._held: dict[_Held, asyncio.Task[None]] = {}

    def __len__(self) -> int:
        return sum(not held.outcome.done() for held in self._held)

    @property
    def is_open(self) -> bool:
        return bool(self._subscriptions)

    async def open(self, cards: list[Card]) -> None:
        """Return once the broker sends the cards' requests here too, so that the worker can leave."""
        broker = self._broker
        try:
            for card in cards:
                on_request = partial(self._on_request, card.model_copy())
                self._subscriptions += [
                    await broker.subscribe(card.subject, on_request, queue=self._namespace),
                    await broker.subscribe(self._replicas_subject(card), self._on_announcement),
                    *await advertise(broker, self._namespace, card.model_copy(), self._update),
                ]
            await broker.flush()
        except OmnibusError:
            await self.close()
            raise

    async def close(self) -> None:
        """Take no more requests. Those that are held stay on offer."""
        subscriptions, self._subscriptions = self._subscriptions, []
        await asyncio.gather(*map(self._broker.drain, subscriptions))

    async def fail(self, error: OmnibusError) -> None:
        for held in self._held:
            held.end(error)
        await asyncio.gather(*self._held.values())

    async def _on_request(self, card: Card, message: Msg) -> None:
        if not is_inbox(message.reply):
            return
        control = new_job_subject(self._namespace)
        held = _Held(IncomingRequest(request=message.data, inbox=message.reply, control=control), card)
        size = len(message.data) + sum(len(other.incoming.request) for other in self._held)
        if len(self) >= MAX_HELD_REQUESTS or size > MAX_HELD_BYTES:
            held.end(OmnibusError("overloaded", "The model is loading, and its queue is full. Try again."))
        elif len(held.incoming.pack(0.0)) > self._broker.max_payload:
            held.end(OmnibusError("too_large", "parts: A request of this size must come in parts.", "parts"))
        self._held[held] = task = asyncio.create_task(self._hold(held))
        task.add_done_callback(lambda _: self._held.pop(held))

    async def _hold(self, held: _Held) -> None:
        incoming, card = held.incoming, held.card
        channel = ReplyChannel(
            self._broker,
            incoming.inbox,
            incoming.control,
            held.end,
            partial(self._hand_over, held),
            nullcontext,
        )
        offer = Announcement(
            replica=card.id, capabilities=capabilities_digest(card), control=incoming.control
        )
        with suppress(OmnibusError):  # Without the broker, the caller cannot be told.
            async with channel.open():
                if not held.outcome.done():
                    await channel.send_heartbeat()
                while not held.outcome.done():
                    self._wake()
                    await self._broker.publish(self._replicas_subject(card), wire.pack(wire.as_map(offer)))
                    with suppress(TimeoutError):
                        await asyncio.wait_for(held.offer_due.wait(), _OFFER_SECONDS)
                    held.offer_due.clear()
                if error := held.outcome.result():
                    await channel.fail(error, card.stage)

    async def _hand_over(self, held: _Held, claim_inbox: str) -> None:
        packed = b"" if held.outcome.done() else held.incoming.pack(time.monotonic() - held.since)
        held.end(None)
        await self._broker.publish(claim_inbox, packed)

    async def _on_announcement(self, message: Msg) -> None:
        with suppress(OmnibusError):
            if not validate_fields(Announcement, wire.unpack(message.data)).control:
                for held in self._held:  # A replica is there, so do not wait for the next round.
                    held.offer_due.set()

    def _replicas_subject(self, card: Card) -> str:
        return replicas_subject(self._namespace, card.stage, model_token(card.name))
