"""Lets the managers on a broker see each other's workers, and give each other orders."""

from typing import Literal

from pydantic import BaseModel

from omnibus import Card, Client
from omnibus.protocol import wire
from omnibus.protocol.cards import MANAGER_STAGE
from omnibus.protocol.worker_states import WorkerState, worker_states
from omnibus.transport.stream import Stream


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
    """A reload has two steps: each manager prepares, and then all commit or all abort."""

    order: Literal["load", "unload", "prepare", "commit", "abort"]
    worker: str = ""  # This is the `id` of the worker to load or unload.


def managed_states(cards: list[Card]) -> list[ManagedState]:
    """Return the managers' rows, each with what its live worker reports."""
    live = {state.worker: dict(state) for state in worker_states(cards) if state.worker}
    return [
        ManagedState.model_validate(row | live.get(row["worker"], {}))
        for card in cards
        if card.stage == MANAGER_STAGE
        for row in card.capabilities["workers"]
    ]


async def send_order(client: Client, manager: str, order: Order) -> None:
    await Stream(client.broker, manager, wire.as_map(order), None, window=1).result()
