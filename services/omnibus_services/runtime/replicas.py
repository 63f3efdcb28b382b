"""Offers a request that this worker must refuse to the other replicas on its subject.

Replicas announce themselves to each other, so a request that no other could take is refused at once.
"""

import asyncio
import hashlib
import json
from collections.abc import Callable
from contextlib import suppress

from cachetools import TTLCache
from nats.aio.msg import Msg
from pydantic import BaseModel

from omnibus.client import Client
from omnibus.errors import OmnibusError, validate_fields
from omnibus.protocol import wire
from omnibus.protocol.cards import Card
from omnibus.protocol.subjects import is_job_subject, model_token, replicas_subject
from omnibus_services.runtime.admission import Admission, AdmissionSlot, overloaded
from omnibus_services.runtime.handover import CLAIM, IncomingRequest, read_handover

_ANNOUNCE_SECONDS = 2
_OFFER_SECONDS = 0.5  # The other replicas have this long to claim a request.
_HANDOVER_SECONDS = 0.1


class Announcement(BaseModel):
    replica: str
    capabilities: str  # This is a digest. Replicas with equal capabilities refuse the same requests.
    # An offer adds the request's control subject, and the fields of `IncomingRequest` with these names.
    control: str = ""
    full: list[str] = []
    unable: list[str] = []


def capabilities_digest(card: Card) -> str:
    return hashlib.sha256(json.dumps(card.capabilities).encode()).hexdigest()


class Replicas:
    def __init__(
        self,
        client: Client,
        card: Card,
        admission: Admission,
        serve: Callable[[IncomingRequest, AdmissionSlot], None],
    ) -> None:
        self._broker = client.broker
        self._namespace = client.namespace
        self._subject = replicas_subject(client.namespace, card.stage, model_token(card.name))
        self._id = card.id
        self._capabilities = capabilities_digest(card)
        self._admission = admission
        self._serve = serve
        self._others: TTLCache[str, str] = TTLCache(4096, ttl=3 * _ANNOUNCE_SECONDS)

    @property
    def has_others(self) -> bool:
        return bool(self._others)

    async def start(self) -> None:
        self._inbox = self._broker.new_inbox()
        self._handovers = await self._broker.subscribe(self._inbox, self._on_claim_reply)
        self._announcements = await self._broker.subscribe(self._subject, self._on_announcement)
        await self._announce()
        self._announcer = asyncio.create_task(self._announce_loop())

    async def stop(self) -> None:
        """Claim no more requests, but still receive those that were already claimed."""
        self._announcer.cancel()
        await self._broker.drain(self._announcements)
        await asyncio.sleep(_HANDOVER_SECONDS if self.has_others else 0)
        await self._broker.drain(self._handovers)

    async def offer(self, incoming: IncomingRequest, refusal: OmnibusError) -> OmnibusError:
        """Leave the others time to claim the request, and return the error to answer with if none has."""
        if refusal.code == "overloaded":
            incoming.full.append(self._id)
        else:
            alike = [replica for replica, digest in self._others.items() if digest == self._capabilities]
            incoming.unable += [self._id, *alike]
        if self._others.keys() - {*incoming.full, *incoming.unable}:
            await self._announce(**incoming.model_dump(include={"control", "full", "unable"}))
            await asyncio.sleep(_OFFER_SECONDS)
        return overloaded() if {*incoming.full} - {*incoming.unable} else refusal

    async def _announce(self, **offer: object) -> None:
        fields = {"replica": self._id, "capabilities": self._capabilities, **offer}
        with suppress(OmnibusError):  # The broker may be away.
            await self._broker.publish(self._subject, wire.pack(fields))

    async def _announce_loop(self) -> None:
        while True:
            await asyncio.sleep(_ANNOUNCE_SECONDS)
            await self._announce()

    async def _on_announcement(self, message: Msg) -> None:
        with suppress(OmnibusError):
            other = validate_fields(Announcement, wire.unpack(message.data))
            if other.replica == self._id:
                return
            is_new = other.replica not in self._others
            self._others[other.replica] = other.capabilities
            if is_new:
                await self._announce()
            # A full replica claims a request that others cannot serve, so that its caller hears a 429.
            wanted = self._id not in (*other.full, *other.unable) and (
                other.unable or not self._admission.is_full
            )
            if wanted and is_job_subject(self._namespace, other.control):
                await self._broker.publish(other.control, CLAIM, self._inbox)

    async def _on_claim_reply(self, message: Msg) -> None:
        if incoming := read_handover(self._namespace, message):
            self._serve(incoming, AdmissionSlot(incoming.control))
