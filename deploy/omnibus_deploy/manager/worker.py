"""Follows one worker of a stack through its processes: started, unloaded, loaded again, and restarted.

Only a process that ends gives back all its memory, its CUDA context included. So that is how a model unloads.
"""

import asyncio
import logging
import math
import secrets
import signal
import time
from collections.abc import Awaitable, Callable, Coroutine
from functools import partial
from typing import Any

from omnibus import Card, Client, OmnibusError
from omnibus.errors import format_list
from omnibus.protocol.cards import MANAGER_STAGE, Usage
from omnibus.protocol.worker_states import State
from omnibus_deploy.manager.memory import ram_needs
from omnibus_deploy.manager.peers import ManagedState
from omnibus_deploy.manager.plan import WorkerPlan
from omnibus_deploy.manager.room import Cause, make_room
from omnibus_deploy.manager.worker_process import RETRY_SECONDS, live_cards, start_process
from omnibus_deploy.stack.config import Stack
from omnibus_deploy.supervisor.process import Child, Supervisor, next_backoff
from omnibus_services.runtime.held_requests import HeldRequests
from omnibus_services.spec import describe_error

_REMINDER_SECONDS = 10

log = logging.getLogger(__name__)


class ManagedWorker:
    def __init__(
        self, client: Client, supervisor: Supervisor, manager: str, plan: WorkerPlan, named: Stack
    ) -> None:
        self.id, self.plan, self._named = secrets.token_hex(8), plan, named
        self.problem = plan.problem
        self._client, self._supervisor, self._manager = client, supervisor, manager
        self._needs = dict(plan.needs)
        self._is_replaced = False
        self._cards: list[Card] = []  # These are those of its latest process.
        self._held = HeldRequests(client, self._wake, self._update_card)
        self._changing = asyncio.Lock()  # Whoever starts or ends a process holds this.
        self._asked_at = 0.0  # This is set while a process is being started.
        self._child: Child | None = None  # This one serves.
        self._leaving: set[Child] = set()
        # Each of these has at most one task: "wake", "retry" and "watch".
        self._duties: dict[str, asyncio.Task[None]] = {}
        self._load_seconds = math.inf  # Its last start took this long.
        self._tasks: set[asyncio.Task[Any]] = set()
        self._backoff = 0.0
        self._started_at = 0.0

    @property
    def state(self) -> State:
        if self._child:
            return "ready"
        if self.problem:
            return "failed"
        if not self._held.is_open:
            return "unloading" if self._leaving else "starting"
        return "loading" if self._asked_at else "unloading" if self._leaving else "unloaded"

    def describe(self) -> ManagedState:
        card = self._cards[0] if self._cards else None
        return ManagedState(
            id=self.id,
            manager=self._manager,
            model=self.plan.model,
            stage=self.plan.stage,
            state=self.state,
            problem=self.problem,
            worker=card.worker if card else "",
            device=card.usage.device if card else "",
            parts=list(self.plan.parts),
            needs=self._needs,
            asked_at=self._asked_at,
            is_leaving=bool(self._leaving),
            is_replaced=self._is_replaced,
        )

    def follow(self, plan: WorkerPlan, named: Stack) -> None:
        """Take an equal plan of a reloaded stack, which may have another idle time."""
        self.plan, self._named = plan, named
        if self._child:
            self._watch(self._child)

    def set_replaced(self, is_replaced: bool) -> None:
        """While its successor starts, a worker's held requests wait for that one."""
        self._is_replaced = is_replaced
        self._wake()

    async def load(self) -> None:
        """Return once the worker serves, or raise why it cannot."""
        if problem := await asyncio.shield(self._spawn(self._load())):
            raise OmnibusError("no_worker", problem, "model", MANAGER_STAGE)

    async def unload(self) -> None:
        """Return once the process has finished its requests and ended."""
        await asyncio.shield(self._spawn(self._unload()))

    async def retire(self) -> None:
        """Leave for good, once every request that has come is served."""
        await self._held.close()
        await asyncio.sleep(2 * RETRY_SECONDS if self._held else 0)  # A successor claims them meanwhile.
        self.set_replaced(False)
        while self._held:  # noqa: ASYNC110 (Other processes claim them.)
            await asyncio.sleep(RETRY_SECONDS)
        await self.stop(signal.SIGUSR1)

    async def stop(self, signum: int = signal.SIGTERM) -> None:
        self._is_replaced = True  # Nothing may wake it now.
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        await self._held.close()
        await self._held.fail(OmnibusError("worker_lost", "The worker was shut down before it had loaded."))
        self._dismiss(signum)
        for child in self._leaving if signum == signal.SIGTERM else ():
            child.terminate()
        await self._until_all_have_left()

    def _spawn(self, work: Coroutine[Any, Any, Any]) -> asyncio.Task[Any]:
        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self._tasks.discard)
        return task

    def _take_up(self, duty: str, work: Callable[[], Coroutine[Any, Any, None]]) -> None:
        if duty not in self._duties or self._duties[duty].done():
            self._duties[duty] = self._spawn(work())

    def _drop(self, duty: str) -> None:
        if (task := self._duties.pop(duty, None)) and task is not asyncio.current_task():
            task.cancel()

    def _wake(self) -> None:
        async def load_if_wanted() -> None:
            async with self._changing:
                if self._held and not self._is_replaced:
                    await self._start("request")

        if not self._child and not self._is_replaced:
            self._take_up("wake", load_if_wanted)

    async def _load(self) -> str | None:
        async with self._changing:
            return await self._start("order")

    async def _start(self, cause: Cause) -> str | None:
        """Start a process unless one serves, and return any problem."""
        if self._child:
            return None
        self._asked_at = time.time()
        try:
            if not await self._find_room(cause):
                return None
            if not self.problem:
                log.info("The %s is %s.", self.plan.label, self.state)
            self._started_at = time.monotonic()
            child, self._cards = await start_process(
                self._client, self._supervisor, self.id, self.plan, self._named, self._load_seconds
            )
        except Exception as error:
            if not isinstance(error, OmnibusError):
                log.exception("The manager failed to start the %s.", self.plan.label)
                error = OmnibusError("no_worker", describe_error(error))
            await self._on_failed_start(error)
            return error.message
        finally:
            self._asked_at = 0.0
        self._child, self.problem, usage = child, None, self._cards[0].usage
        # What it took is a better guess than the size of its files.
        taken = dict.fromkeys(self._needs, usage.gpu_memory) | ram_needs(usage.memory)
        self._needs = {pool: max(need, taken[pool]) for pool, need in self.plan.needs.items()}
        self._load_seconds = seconds = time.monotonic() - self._started_at
        log.info("The %s is ready after %.1f s, on %s.", self.plan.label, seconds, usage.device)
        self._drop("retry")
        self._watch(child)
        await self._held.close()
        return None

    async def _find_room(self, cause: Cause) -> bool:
        while True:
            try:
                return await make_room(self._client, self.describe(), cause)
            except OmnibusError as error:
                if error.code != "broker_unavailable":
                    raise
            await asyncio.sleep(RETRY_SECONDS)

    async def _on_failed_start(self, error: OmnibusError) -> None:
        message = error.message
        if error.code == "overloaded" and self._cards:  # The next request may find room.
            log.warning("%s", message)
        else:
            if message != self.problem:
                log.error("The %s failed to start: %s", self.plan.label, message)
            self.problem, message = message, f"The worker of {self.plan.model} failed to load. See its log."
            await self._held.close()
            if self._cards:  # It has run before, so the cause may pass.
                self._take_up("retry", self._restart)
        await self._held.fail(OmnibusError(error.code, message, stage=self.plan.stage))

    async def _restart(self) -> None:
        """Try until the worker serves, or waits unloaded for a request."""
        lasted = 0 if self.problem else time.monotonic() - self._started_at
        while True:
            self._backoff, lasted = next_backoff(self._backoff, lasted), 0
            await asyncio.sleep(self._backoff)
            async with self._changing:
                await self._start("retry")
            if not self.problem:
                return

    async def _unload(self) -> None:
        async with self._changing:
            if self._child:
                await self._hold_requests()
                self._dismiss(signal.SIGUSR1)
                log.info("The %s is unloading.", self.plan.label)
                self._wake()
        await self._until_all_have_left()

    async def _hold_requests(self) -> None:
        while not self._held.is_open:
            try:
                await self._held.open(self._cards)
            except OmnibusError:
                await asyncio.sleep(RETRY_SECONDS)

    def _dismiss(self, signum: int) -> None:
        child, self._child = self._child, None
        self._drop("watch")
        if child:
            child.terminate(signum)
            self._leaving.add(child)
            child.task.add_done_callback(lambda _: self._leaving.discard(child))

    async def _until_all_have_left(self) -> None:
        if self._leaving:
            await asyncio.wait([child.task for child in self._leaving])

    def _watch(self, child: Child) -> None:
        self._drop("watch")
        self._take_up("watch", partial(self._wait_for_death_or_idleness, child))

    async def _wait_for_death_or_idleness(self, child: Child) -> None:
        limit, idle = self.plan.idle_unload, 0.0
        while not child.task.done():
            if limit and idle >= limit:
                self._spawn(self._unload())
                return
            await asyncio.wait([child.task], timeout=limit - idle if limit else None)
            if not child.task.done():
                cards = await live_cards(self._client, [card.id for card in self._cards])
                idle = cards[0].usage.idle if cards else 0.0
        self._spawn(self._replace_dead(child))

    async def _replace_dead(self, child: Child) -> None:
        child.task.exception()
        async with self._changing:
            if self._child is child:
                self._child = None
                await self._hold_requests()
        log.warning("The %s exited with status %d; restarting it.", self.plan.label, child.status)
        self._take_up("retry", self._restart)

    def _update_card(self, card: Card) -> None:
        card.state = "loading" if self._asked_at or self._child else "unloaded"
        card.usage, card.stack = Usage(device=card.usage.device), self._named.info
        card.load = card.load.model_copy(update={"running": 0, "paused": 0, "queued": len(self._held)})


async def load_all(
    workers: list[ManagedWorker], load: Callable[[ManagedWorker], Awaitable[None]] = ManagedWorker.load
) -> None:
    """Start the workers together. One that fails keeps its `problem`."""
    for worker in workers:
        if worker.plan.problem:
            log.error("The %s failed to start: %s", worker.plan.label, worker.plan.problem)
    reminding = asyncio.create_task(_log_reminders(workers))
    try:
        await asyncio.gather(
            *(load(each) for each in workers if not each.plan.problem), return_exceptions=True
        )
    finally:
        reminding.cancel()


async def _log_reminders(workers: list[ManagedWorker]) -> None:
    while True:
        await asyncio.sleep(_REMINDER_SECONDS)
        log.info(
            "Still loading: %s", format_list(each.plan.model for each in workers if each.state == "starting")
        )
