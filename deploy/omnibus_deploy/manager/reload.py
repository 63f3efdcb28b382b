"""Starts a reloaded stack's new workers beside one manager's old ones.

The `models` service leads the reload, and the manager then commits or aborts it.
"""

import asyncio
from collections.abc import Callable
from contextlib import suppress

from omnibus import Client, OmnibusError
from omnibus.errors import SetupError, format_list
from omnibus.protocol.cards import LISTING_SECONDS
from omnibus.protocol.worker_states import worker_states
from omnibus_deploy.manager.peers import discover_managers
from omnibus_deploy.manager.plan import StackPlan, WorkerPlan
from omnibus_deploy.manager.worker import ManagedWorker, load_all
from omnibus_deploy.stack.voice_names import check_voice_names

_CHECK_SECONDS = 1
_MISSED_CHECKS = 5  # A busy manager may miss a round of discovery.


class Reload:
    def __init__(
        self,
        client: Client,
        old_plan: StackPlan,
        old_workers: list[ManagedWorker],
        plan: StackPlan,
        create: Callable[[WorkerPlan, StackPlan], ManagedWorker],
    ) -> None:
        if old_plan.workers and not plan.workers and not plan.named.workers:
            raise SetupError("The stack file has no model. To stop the stack, stop its processes.")
        self._client, self._old_stack, self.plan = client, old_plan.named, plan
        # A worker that has failed is tried again, since its files may have been mended.
        self._already_broken = [each.plan for each in old_workers if each.problem]
        kept = {
            each.plan.label: each for each in old_workers if each.plan in plan.workers and not each.problem
        }
        self.workers = [kept.get(each.label) or create(each, plan) for each in plan.workers]
        self.incoming = [each for each in self.workers if each not in old_workers]
        self.outgoing = [each for each in old_workers if each not in self.workers]

    async def start_models(self) -> None:
        self._check_started()
        await self._start([each for each in self.incoming if each.plan.stage != "pipeline"])

    async def start_pipelines(self) -> None:
        """A pipeline takes requests at once, so this waits until every manager has started its models."""
        cards, stack = await self._client.discover(LISTING_SECONDS), self.plan.named
        added = stack.workers.keys() - self._old_stack.workers.keys()
        if unserved := added - {each.model for each in worker_states(cards)}:
            raise SetupError(
                f"No worker runs {format_list(unserved)}. Start one first, since a manager that was started "
                "for one model takes no other."
            )
        outgoing = {each.describe().worker for each in self.outgoing}
        staying = [card for card in cards if card.worker not in outgoing]
        await check_voice_names(stack, staying, self._client)
        await self._start([each for each in self.incoming if each.plan.stage == "pipeline"])

    async def _start(self, workers: list[ManagedWorker]) -> None:
        for old in self.outgoing:
            if any(old.plan.model == new.plan.model and old.plan.stage == new.plan.stage for new in workers):
                old.set_replaced(True)
        await load_all(workers, self._load)
        self._check_started()

    async def _load(self, worker: ManagedWorker) -> None:
        # A worker sizes its KV cache from the memory that is free as it starts.
        await asyncio.gather(*(old.unload() for old in self.outgoing if old.plan.gpus & worker.plan.gpus))
        await worker.load()

    def _check_started(self) -> None:
        for worker in self.incoming:
            if worker.problem and worker.plan not in self._already_broken:
                raise SetupError(f"{worker.plan.model} failed to start: {worker.problem}")


async def wait_until_abandoned(client: Client, reload_id: str) -> None:
    """Return once no manager leads the reload, because that one has died or has lost the broker."""
    missed = 0
    while missed < _MISSED_CHECKS:
        await asyncio.sleep(_CHECK_SECONDS)
        missed += 1
        with suppress(OmnibusError):
            if any(card.capabilities["leads"] == reload_id for card in await discover_managers(client)):
                missed = 0
