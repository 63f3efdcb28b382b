"""Runs the workers of one stack, and carries out the orders that are sent to it."""

import asyncio
import logging
import secrets
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from typing import Any

from omnibus import Card, Client, OmnibusError
from omnibus.errors import SetupError, format_list, validate_fields
from omnibus.protocol.cards import MANAGER_STAGE, Load
from omnibus.protocol.subjects import manager_subject
from omnibus_deploy.manager.peers import Order, tell_gateways
from omnibus_deploy.manager.plan import Planner, StackPlan, WorkerPlan
from omnibus_deploy.manager.reload import Reload, wait_until_abandoned
from omnibus_deploy.manager.service import ModelsService
from omnibus_deploy.manager.worker import ManagedWorker, load_all
from omnibus_deploy.manager.worker_process import RETRY_SECONDS
from omnibus_deploy.stack.config import Stack
from omnibus_deploy.supervisor.process import Supervisor
from omnibus_services.runtime.discovery import advertise
from omnibus_services.runtime.usage import UsageMeter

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
        """`adopt_stack` is given a reloaded stack before the gateways are."""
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
        self._has_started = asyncio.Event()
        self._reload_id = ""
        self._reload: Reload | None = None
        self._step: asyncio.Future[None] | None = None
        self._guard: asyncio.Task[None] | None = None
        self._retiring: list[ManagedWorker] = []

    @property
    def workers(self) -> list[ManagedWorker]:
        """Return every worker, also those that a reload is starting or stopping."""
        return [*self._workers, *(self._reload.incoming if self._reload else ()), *self._retiring]

    async def start(self) -> None:
        """Return once every worker has loaded or failed. If no model has loaded, raise why."""
        await advertise(self._client.broker, self._client.namespace, self._card, self._update_card)
        await self._service.start(self._card.subject, self._obey)
        await load_all(self._workers)
        self._has_started.set()
        models = [each for each in self._workers if each.plan.stage != "pipeline"] or self._workers
        if models and all(each.problem for each in models):
            raise SetupError(f"No model has started. {models[0].plan.model}: {models[0].problem}")

    @property
    def stop_steps(self) -> list[Callable[[], Awaitable[None]]]:
        """A pipeline's requests need the other workers, so it stops before them."""
        return [self._service.stop, partial(self._stop, pipelines=True), partial(self._stop, pipelines=False)]

    async def _stop(self, pipelines: bool) -> None:
        for task in filter(None, (self._step, self._guard)):
            task.cancel()
        await asyncio.gather(
            *(each.stop() for each in self.workers if (each.plan.stage == "pipeline") == pipelines)
        )

    def _create(self, plan: WorkerPlan, stack: StackPlan) -> ManagedWorker:
        return ManagedWorker(self._client, self._supervisor, self._card.subject, plan, stack.named)

    def _update_card(self, card: Card) -> None:
        card.capabilities = {
            "workers": [worker.describe().model_dump() for worker in self.workers],
            "reload": self._reload_id,
            "leads": self._service.leads,
        }
        card.stack, card.usage = self._plan.named.info, self._meter.measure()

    async def _obey(self, fields: dict[str, Any]) -> dict[str, Any]:
        order = validate_fields(Order, fields)
        try:
            if order.order in ("load", "unload"):
                for worker in [each for each in self.workers if each.id == order.id]:
                    await (worker.load() if order.order == "load" else worker.unload())
            elif order.order == "start_models":
                await self._begin_reload(order.id)
            elif order.id == self._reload_id and order.order == "abort":
                await self._abort()
            elif order.id == self._reload_id and self._reload:
                await (self._commit if order.order == "commit" else self._start_pipelines)(self._reload)
            elif order.order != "abort":
                raise _given_up()
        except SetupError as error:
            raise OmnibusError("invalid_request", str(error)) from None
        return {}

    async def _begin_reload(self, reload_id: str) -> None:
        async def start_models() -> None:
            await self._has_started.wait()
            plan = await asyncio.to_thread(self._planner.plan_again)
            self._reload = Reload(self._client, self._plan, self._workers, plan, self._create)
            await self._reload.start_models()

        async def abort_if_abandoned() -> None:
            await wait_until_abandoned(self._client, reload_id)
            log.warning("The reload has lost its leader, so the stack stays as it was.")
            self._guard = None
            await self._abort()

        if self._reload_id:
            raise OmnibusError("overloaded", "Another reload is under way. Try again when it has ended.")
        self._reload_id, self._guard = reload_id, asyncio.create_task(abort_if_abandoned())
        await self._run_step(start_models())

    async def _start_pipelines(self, reload: Reload) -> None:
        await self._run_step(reload.start_pipelines())
        if self._adopt_stack:
            await self._run_step(self._adopt_stack(reload.plan.named))

    async def _run_step(self, step: Awaitable[None]) -> None:
        """Run a step of a reload, so that an abort can cut it short."""
        self._step = task = asyncio.ensure_future(step)
        await asyncio.wait([task])
        if task.cancelled():
            raise _given_up()
        task.result()

    async def _commit(self, reload: Reload) -> None:
        """The gateways switch first, and only then do the old workers leave."""
        self._end_steps(retiring=reload.outgoing)
        self._plan, self._workers = reload.plan, reload.workers
        for worker, plan in zip(self._workers, self._plan.workers, strict=True):
            worker.follow(plan, self._plan.named)
        while True:
            with suppress(OmnibusError):  # The broker may be away.
                problems = await tell_gateways(self._client, "apply")
                break
            await asyncio.sleep(RETRY_SECONDS)
        await self._retire()
        running = format_list(each.plan.model for each in self._workers if not each.problem)
        log.info("Reloaded the stack, and running: %s", running or "nothing")
        if problems:
            raise SetupError(f"The workers have changed, but a gateway kept its old stack: {problems[0]}")

    async def _abort(self) -> None:
        self._end_steps(retiring=self._reload.incoming if self._reload else [])
        for worker in self._workers:
            worker.set_replaced(False)
        with suppress(SetupError):  # This stack has been running, whatever is wrong with it now.
            await asyncio.to_thread(self._planner.revert_to, self._plan)
            if self._adopt_stack:
                await self._adopt_stack(self._plan.named)
        await self._retire()

    def _end_steps(self, retiring: list[ManagedWorker]) -> None:
        for task in filter(None, (self._step, self._guard)):
            task.cancel()
        # The id stays set until the workers have left, but it is one that no further order has.
        self._reload, self._retiring, self._reload_id = None, retiring, "ending"

    async def _retire(self) -> None:
        async def retire(worker: ManagedWorker) -> None:
            await worker.retire()
            self._retiring.remove(worker)

        for pipelines in (True, False):  # A pipeline's requests need the other workers.
            tier = [each for each in self._retiring if (each.plan.stage == "pipeline") == pipelines]
            await asyncio.gather(*map(retire, tier))
        self._reload_id = ""


def _given_up() -> OmnibusError:
    return OmnibusError("no_worker", "A manager has given the reload up. Try again.")
