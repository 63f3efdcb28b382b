"""Starts one process of a worker, and waits for its cards."""

import asyncio
import signal

from omnibus import Card, Client, OmnibusError
from omnibus_deploy.manager.plan import WorkerPlan
from omnibus_deploy.stack.config import Stack
from omnibus_deploy.supervisor.process import OMNIBUS, Child, Supervisor

# A start gets ten times as long as the last one took, within these bounds.
MIN_LOAD_SECONDS, MAX_LOAD_SECONDS = 120, 1800
RETRY_SECONDS = 0.25  # A broker that is away is asked again after this long.


async def start_process(
    client: Client, supervisor: Supervisor, name: str, plan: WorkerPlan, named: Stack, last_seconds: float
) -> tuple[Child, list[Card]]:
    """Return once the broker knows the process's subjects. `name` tells its files from other workers'."""
    # Each start reads copies, so a stack file that is being edited changes nothing until a reload.
    own_file, named_file = supervisor.file(f"{name}.toml"), supervisor.file(f"{name}-named.toml")
    await asyncio.to_thread(plan.stack.write, own_file)
    await asyncio.to_thread(named.write, named_file)
    files = ["--stack", str(own_file), "--defaults-from", str(named_file)]
    child = supervisor.start(plan.label, [*OMNIBUS, "worker", plan.model, *files, *plan.flags])
    limit = min(max(10 * last_seconds, MIN_LOAD_SECONDS), MAX_LOAD_SECONDS)
    try:
        async with asyncio.timeout(limit):
            while ids := (await child.ready()).split():
                if len(cards := await live_cards(client, ids)) == len(ids):
                    return child, cards
    except (asyncio.CancelledError, TimeoutError) as error:
        child.terminate(signal.SIGKILL)
        if isinstance(error, TimeoutError):
            raise OmnibusError("no_worker", f"It did not load in {limit:.0f} s.") from None
        raise
    child.task.exception()
    raise OmnibusError("no_worker", child.problem or f"Its process ended with status {child.status}.")


async def live_cards(client: Client, ids: list[str]) -> list[Card]:
    """Return those of the cards that their own process answers with."""
    try:
        by_id = {card.id: card for card in await client.discover() if card.state == "ready"}
    except OmnibusError:
        await asyncio.sleep(RETRY_SECONDS)
        return []
    return [by_id[each] for each in ids if each in by_id]
