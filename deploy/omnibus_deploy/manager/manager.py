"""Runs the workers of one stack, and carries out the orders that are sent to it."""

import asyncio
import logging
import secrets
import time
from collections.abc import Awaitable, Callable, Iterable
from contextlib import suppress
from functools import partial
from typing import Any

from omnibus import Card, Client, OmnibusError
from omnibus.errors import SetupError, format_list, validate_fields
from omnibus.protocol.cards import MANAGER_STAGE, Load
from omnibus.protocol.subjects import manager_subject
from omnibus_deploy.manager.peers import Order
from omnibus_deploy.manager.plan import Planner, StackPlan, WorkerPlan
from omnibus_deploy.manager.service import ModelsService
from omnibus_deploy.manager.worker import ManagedWorker
from omnibus_deploy.stack.config import Stack
from omnibus_deploy.supervisor.process import Supervisor
from omnibus_services.runtime.discovery import advertise
from omnibus_services.runtime.usage import UsageMeter

_REMINDER_SECONDS = 10

log = logging.getLogger(__name__)


class Manager:
    def __init__(
        self,
        client: Client,
        supervisor: Supervisor,
        planner: Planner,
        plan: StackPlan,
        adopt_stack: Callable[[Stack], Awaitable[None]] | None = None,
    ) -> None:
        """`adopt_stack` is given a reloaded stack before the gateways are, and may refuse it."""
        self._client, self._supervisor, self._planner = client, supervisor, planner
        self._plan, self._adopt_stack = plan, adopt_stack
        manager_id = secrets.token_hex(8)
        self._card = Card(
            id=manager_id,
            worker=f"manager-{manager_id[:6]}",
            stage=MANAGER_STAGE,
            name="manager",
            subject=manager_subject(client.namespace, manager_id),
            started=int(time.time()),
            capabilities={},
            load=Load(running=0, queued=0, max_jobs=0, max_queue=0),
        )
        self._meter = UsageMeter(with_children=False)
        self._service = ModelsService(client)
        self._workers = [self._create(each, plan) for each in plan.workers]
        self._prepared: tuple[StackPlan, list[ManagedWorker]] | None = None
        self._retiring: list[ManagedWorker] = []
        self._reloading = asyncio.Lock()

    @property
    def workers(self) -> list[ManagedWorker]:
        """Return every worker, also those that a reload is starting or stopping."""
        return [*dict.fromkeys([*self._workers, *(self._prepared or (None, []))[1], *self._retiring])]

    async def start(self) -> None:
        """Return once every worker has loaded or failed. If no model has loaded, raise why."""
        async with self._reloading:
            await advertise(self._client.broker, self._client.namespace, self._card, self._update_card)
            await self._service.start(self._card.subject, self._obey)
            await self._load_all(self._workers)
        models = [each for each in self._workers if each.plan.stage != "pipeline"] or self._workers
        if models and all(each.problem for each in models):
            raise SetupError(f"No model has started. {models[0].plan.model}: {models[0].problem}")

    @property
    def stop_steps(self) -> list[Callable[[], Awaitable[None]]]:
        """A pipeline's requests need the other workers, so it stops before them."""
        return [self._service.stop, partial(self._stop, pipelines=True), partial(self._stop, pipelines=False)]

    async def _stop(self, pipelines: bool) -> None:
        await asyncio.gather(
            *(each.stop() for each in self.workers if (each.plan.stage == "pipeline") == pipelines)
        )

    def _create(self, plan: WorkerPlan, stack: StackPlan) -> ManagedWorker:
        return ManagedWorker(self._client, self._supervisor, self._card.subject, plan, stack.named)

    def _update_card(self, card: Card) -> None:
        card.capabilities = {"workers": [worker.describe().model_dump() for worker in self.workers]}
        card.stack, card.usage = self._plan.named.info, self._meter.measure()

    async def _load_all(self, workers: list[ManagedWorker]) -> None:
        for worker in workers:
            if worker.plan.problem:
                log.error("The %s failed to start: %s", worker.plan.label, worker.plan.problem)
        startable = [worker for worker in workers if not worker.plan.problem]
        loading = asyncio.gather(*(worker.load() for worker in startable), return_exceptions=True)
        while (await asyncio.wait([loading], timeout=_REMINDER_SECONDS))[1]:
            waiting = format_list(worker.plan.model for worker in workers if worker.state == "starting")
            log.info("Still loading: %s", waiting)

    async def _obey(self, fields: dict[str, Any]) -> dict[str, Any]:
        order = validate_fields(Order, fields)
        if order.order in ("load", "unload"):
            for worker in [each for each in self.workers if each.id == order.worker]:
                await (worker.load() if order.order == "load" else worker.unload())
        else:
            async with self._reloading:
                await {"prepare": self._prepare, "commit": self._commit, "abort": self._abort}[order.order]()
        return {}

    async def _prepare(self) -> None:
        """Start the new and the changed workers beside those that serve."""
        await self._abort()
        try:
            plan = await asyncio.to_thread(self._planner.plan_again)
            # A worker that has failed is tried again, since its files may have been mended.
            kept = {
                each.plan.label: each
                for each in self._workers
                if each.plan in plan.workers and not each.problem
            }
            workers = [kept.get(each.label) or self._create(each, plan) for each in plan.workers]
            self._prepared = plan, workers
            await self._start_beside([each for each in workers if each not in self._workers], kept.values())
            if self._adopt_stack:
                await self._adopt_stack(plan.named)
        except SetupError as error:
            raise OmnibusError("invalid_request", str(error)) from None

    async def _start_beside(self, new: list[ManagedWorker], kept: Iterable[ManagedWorker]) -> None:
        already_broken = [each.plan for each in self._workers if each.problem]

        def check() -> None:
            for worker in new:
                if worker.problem and worker.plan not in already_broken:
                    raise SetupError(f"{worker.plan.model} failed to start: {worker.problem}")

        check()
        old = [each for each in self._workers if each not in kept]
        for worker in old:
            worker.set_replaced(any(each.plan.model == worker.plan.model for each in new))
        if any(each.plan.on_gpu for each in new):
            # A worker sizes its KV cache from the memory that is free as it starts.
            await asyncio.gather(*(each.unload() for each in old if each.plan.on_gpu))
        # A new pipeline takes requests at once, so its models go first.
        await _in_two_tiers(new, self._load_all, pipelines_first=False)
        check()

    async def _commit(self) -> None:
        if not self._prepared:
            return
        (self._plan, workers), self._prepared = self._prepared, None
        old, self._workers = [each for each in self._workers if each not in workers], workers
        for worker, plan in zip(workers, self._plan.workers, strict=True):
            worker.follow(plan, self._plan.named)
        await self._retire(old)
        log.info("Reloaded the stack, which has: %s", format_list(each.plan.model for each in workers))

    async def _abort(self) -> None:
        if not self._prepared:
            return
        (_, workers), self._prepared = self._prepared, None
        for worker in self._workers:
            worker.set_replaced(False)
        if self._adopt_stack:
            with suppress(SetupError):  # This stack has been running, whatever is wrong with it now.
                await self._adopt_stack(self._plan.named)
        await self._retire([each for each in workers if each not in self._workers])

    async def _retire(self, workers: list[ManagedWorker]) -> None:
        async def retire_all(tier: list[ManagedWorker]) -> None:
            await asyncio.gather(*(each.retire() for each in tier))

        self._retiring = workers
        await _in_two_tiers(workers, retire_all, pipelines_first=True)
        self._retiring = []


async def _in_two_tiers(
    workers: list[ManagedWorker], act: Callable[[list[ManagedWorker]], Awaitable[None]], pipelines_first: bool
) -> None:
    for pipelines in (pipelines_first, not pipelines_first):
        await act([each for each in workers if (each.plan.stage == "pipeline") == pipelines])
