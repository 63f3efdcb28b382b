"""Makes room for a worker that is about to start, by unloading the one that has been idle longest.

The workers are found through discovery, so those of other managers on the machine make room too.
"""

import asyncio
import logging
import math
import time
from typing import Literal

from omnibus import Client, OmnibusError
from omnibus.errors import format_list
from omnibus_deploy.manager import memory
from omnibus_deploy.manager.peers import ManagedState, Order, managed_states, send_order

Cause = Literal["order", "request", "retry"]
# A worker that is finishing its requests may itself be waiting for the model that wants its memory.
MAX_WAIT_SECONDS = 300
_PLENTY = 10  # With this many times its need free, a worker starts without the 0.1 s of discovery.

log = logging.getLogger(__name__)


async def make_room(client: Client, own: ManagedState, cause: Cause) -> bool:
    """Return true once the worker fits, or no other could make room. It then reports any shortage itself.

    Return false if its start is not worth another's unloading: it is only a retry, or a replica can serve.
    """
    free = await asyncio.to_thread(memory.free_memory, own.needs)
    if all(_PLENTY * need < free.get(pool, math.inf) for pool, need in own.needs.items()):
        return True
    deadline = time.monotonic() + MAX_WAIT_SECONDS
    orders: dict[str, asyncio.Task[None]] = {}
    try:
        while True:
            workers = managed_states(await client.discover())
            free = await asyncio.to_thread(memory.free_memory, own.needs)
            # The workers that asked earlier have yet to take their memory.
            ahead = [each for each in workers if 0 < each.asked_at < own.asked_at]
            short = {
                pool
                for pool, need in own.needs.items()
                if free.get(pool, math.inf) - sum(each.needs.get(pool, 0) for each in ahead) < need
            }
            refused = [worker for worker, order in orders.items() if order.done() and order.exception()]
            rivals = [each for each in workers if short & each.needs.keys() and each.id not in refused]
            # A pipeline holds next to nothing, and its requests may be waiting for this very model.
            loaded = [each for each in rivals if each.state == "ready" and each.stage != "pipeline"]
            leaving = [each.model for each in rivals if each.is_leaving and each.stage != "pipeline"]
            if any(each in ahead for each in rivals):
                deadline = time.monotonic() + MAX_WAIT_SECONDS
            elif leaving or not all(order.done() for order in orders.values()):
                if time.monotonic() > deadline:
                    busy = format_list(leaving)
                    raise OmnibusError("overloaded", f"{own.model} does not fit beside {busy}, still busy.")
            elif loaded and (cause == "retry" or (cause == "request" and _has_replica(own, workers))):
                return False
            elif loaded:
                victim = max(loaded, key=lambda each: (each.is_replaced, each.idle))
                log.info("Unloading %s to make room for %s.", victim.model, own.model)
                order = send_order(client, victim.manager, Order(order="unload", id=victim.id))
                orders[victim.id] = asyncio.create_task(order)
            else:
                return True
    finally:
        for order_task in orders.values():
            order_task.cancel()
        await asyncio.gather(*orders.values(), return_exceptions=True)


def _has_replica(own: ManagedState, workers: list[ManagedState]) -> bool:
    return any((each.model, each.stage, each.state) == (own.model, own.stage, "ready") for each in workers)
