"""Joins the managers' cards, which know every worker of their stacks, with those of the workers."""

from typing import Literal

from omnibus.protocol.cards import MANAGER_STAGE, Card, Usage

# Requests get a 503 while a worker is `starting` or has `failed`. In the other states they are served.
State = Literal["starting", "ready", "unloading", "unloaded", "loading", "failed"]


class WorkerState(Usage):
    """Describes a model's worker, whether or not it has a process."""

    model: str
    stage: str
    state: State
    managed: bool = True  # Only a worker that has a manager can be loaded and unloaded.
    problem: str | None = None  # This says why it has failed.
    worker: str = ""  # This is the `worker` on its cards, once it has had any.


def worker_states(cards: list[Card]) -> list[WorkerState]:
    """Return the managed workers in the order of their stacks, and then the others."""
    rows = [
        (card.stack.place_of(row["model"]), WorkerState.model_validate(row))
        for card in cards
        if card.stage == MANAGER_STAGE
        for row in card.capabilities["workers"]
    ]
    states = [state for _, state in sorted(rows, key=lambda row: row[0])]
    live = {
        card.worker or card.id: card for card in reversed(cards) if card.is_model and card.state == "ready"
    }
    for index, state in enumerate(states):
        if card := live.pop(state.worker, None):
            states[index] = state.model_copy(update=dict(card.usage))
    return states + [
        WorkerState(
            model=card.name, stage=card.stage, state="ready", managed=False, worker=worker, **dict(card.usage)
        )
        for worker, card in reversed(live.items())
    ]
