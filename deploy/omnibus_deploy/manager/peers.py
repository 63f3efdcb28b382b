"""Lets the managers on a broker see each other's workers, and give each other orders."""

from typing import Literal

from pydantic import BaseModel

from omnibus import Card, Client, OmnibusError
from omnibus.protocol import wire
from omnibus.protocol.cards import LISTING_SECONDS, MANAGER_STAGE
from omnibus.protocol.subjects import routing_subject
from omnibus.protocol.worker_states import WorkerState, worker_states
from omnibus.transport.stream import Stream

_GATEWAY_SECONDS = 0.5


class ManagedState(WorkerState):
    """This is a row of a manager's card."""

    id: str
    manager: str  # This is the subject on which its manager takes orders.
    parts: list[str] = []
    needs: dict[str, int] = {}
    asked_at: float = 0.0  # It began to start or load at this Unix time.
    is_leaving: bool = False  # An earlier process is still finishing its requests.
    is_replaced: bool = False  # A reload is starting the worker that takes its place.


class Order(BaseModel):
    """Each step of a reload goes to every manager, and the next follows once all have answered."""

    order: Literal["load", "unload", "start_models", "start_pipelines", "commit", "abort"]
    id: str  # This names the worker to load or unload, or else the reload.


def managed_states(cards: list[Card]) -> list[ManagedState]:
    """Return the managers' rows, each with what its live worker reports."""
    live = {state.worker: dict(state) for state in worker_states(cards) if state.worker}
    return [
        ManagedState.model_validate(row | live.get(row["worker"], {}))
        for card in cards
        if card.stage == MANAGER_STAGE
        for row in card.capabilities["workers"]
    ]


async def discover_managers(client: Client) -> list[Card]:
    return [card for card in await client.discover(LISTING_SECONDS) if card.stage == MANAGER_STAGE]


async def send_order(client: Client, manager: str, order: Order) -> None:
    try:
        await Stream(client.broker, manager, wire.as_map(order), None, window=1).result()
    except OmnibusError as error:
        if error.stage or error.code not in ("no_worker", "worker_lost", "worker_lost_twice"):
            raise
        raise OmnibusError("no_worker", "One of the stack's managers has stopped answering.") from None


async def tell_gateways(client: Client, step: Literal["check", "apply"]) -> list[str]:
    """Have the gateways read their stack files, and return what they find wrong."""
    replies = await client.gather(routing_subject(client.namespace, step), _GATEWAY_SECONDS)
    return [reply.decode() for reply in replies if reply]
