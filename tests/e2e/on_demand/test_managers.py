"""Managers by themselves, as each container of a compose stack runs one."""

import asyncio
import os
import signal
from contextlib import AsyncExitStack, suppress
from dataclasses import replace

import psutil
import pytest

from omnibus import Client, End, OmnibusError
from omnibus_deploy.logs import LogFormat, LogLevel
from omnibus_deploy.manager import memory, worker_process
from omnibus_deploy.manager.manager import Manager
from omnibus_deploy.manager.peers import Order, send_order
from omnibus_deploy.manager.plan import Planner
from omnibus_deploy.stack.config import ModelEntry, PipelineEntry, Stack
from omnibus_deploy.supervisor.process import Supervisor, child_environment
from omnibus_services.runtime import held_requests
from omnibus_services.runtime.held_requests import HeldRequests
from omnibus_services.runtime.worker import Worker
from tests.support.bare import publisher
from tests.support.processes import OMNIBUS, wait_until


async def is_in_state(client, model, state):
    return any((each.model, each.state) == (model, state) for each in await client.models("list"))


async def states(client):
    return {each.model: each.state for each in await client.models("list")}


@pytest.mark.real_weights
async def test_an_idle_worker_unloads_stays_healthy_and_leaves_no_process(site, tmp_path):
    file = tmp_path / "health"
    command = [*OMNIBUS, "worker", "piper", "--nats", site.nats, "--health-file", file]
    manager = site.spawn(command, "is unloading", OMNIBUS_IDLE_UNLOAD="0.5").ready()
    wait_until(lambda: len(manager.system.children(recursive=True)) == 1)  # This one is the watchdog.
    touched = file.stat().st_mtime
    site.stand_in("tone")
    async with Client(site.nats) as client:
        assert await states(client) == {"piper": "unloaded", "tone": "ready"}
        with pytest.raises(OmnibusError, match="'tone' has no manager"):
            await client.models("unload", "tone")
        async with client.speak("piper", "Hello.") as frames:
            await anext(frames)
            children = manager.system.children(recursive=True)
            manager.signal(signal.SIGTERM)
            assert isinstance([frame async for frame in frames][-1], End)
    assert manager.popen.wait(30) == 0
    assert psutil.wait_procs(children, 10)[1] == [] or all(each.status() == "zombie" for each in children)
    assert file.stat().st_mtime > touched
    assert "Traceback" not in manager.output


def worker_processes():
    return [
        each
        for each in psutil.process_iter(["ppid", "cmdline"])
        if each.info["ppid"] == os.getpid() and (each.info["cmdline"] or [])[4:5] == ["worker"]
    ]


def pipers(*names, **settings):
    return Stack(models={name: ModelEntry(source="piper", threads=1, **settings) for name in names})


def chain(name, **settings):
    """A pipeline starts in a third of Piper's time."""
    return Stack(pipelines={name: PipelineEntry(thinker="any", **settings)})


async def until(condition):
    async with asyncio.timeout(60):
        while not await condition():
            pass


@pytest.fixture
async def manage(site):
    """Run a manager in this process. `read` gives its stack, or that and the whole stack."""
    async with AsyncExitStack() as running:

        async def manage(read, planner_class=Planner):
            def read_both():
                return stacks if isinstance(stacks := read(), tuple) else (stacks, stacks)

            client = await running.enter_async_context(Client(site.nats))
            environment = child_environment(client, LogFormat.text, LogLevel.info)
            supervisor, planner = Supervisor(environment, LogFormat.text), planner_class(read_both)
            running.push_async_callback(supervisor.close)
            manager = Manager(client, supervisor, planner, planner.plan_again())
            for step in reversed(manager.stop_steps):
                running.push_async_callback(step)
            await manager.start()
            return client

        yield manage


@pytest.fixture
def room_for(monkeypatch):
    """Stand for a machine that holds so many Pipers. Return the number of workers at each look."""

    def room_for(workers):
        def free_memory(pools):
            counts.append(count := len(worker_processes()))
            return dict.fromkeys(pools, 900e6 if count < workers else 0)

        counts = []
        monkeypatch.setattr(memory, "free_memory", free_memory)
        return counts

    return room_for


@pytest.mark.slow
@pytest.mark.real_weights
async def test_the_model_that_is_idle_longest_makes_room_whichever_manager_has_it(manage, room_for):
    counts = room_for(2)
    client = await manage(lambda: pipers("a", "b"))
    await client.speak("a", "Hi.").result()
    await manage(lambda: pipers("c"))
    assert await states(client) == {"a": "ready", "b": "unloaded", "c": "ready"}
    await client.speak("b", "Hi.").result()
    await until(lambda: is_in_state(client, "b", "ready"))
    assert await states(client) == {"a": "unloaded", "b": "ready", "c": "ready"}
    assert max(counts) == 2


@pytest.mark.slow
@pytest.mark.real_weights
async def test_no_replica_is_unloaded_for_another(manage, room_for):
    client = await manage(lambda: pipers("a", replicas=2))
    await client.models("unload", "a")
    room_for(1)
    await client.speak("a", "Hi.").result()
    await until(lambda: is_in_state(client, "a", "ready"))
    (first,) = worker_processes()
    for _ in range(10):
        await client.speak("a", "Hi.").result()
    assert sorted(each.state for each in await client.models("list")) in (
        ["ready", "unloaded"],
        ["loading", "ready"],
    )
    assert worker_processes() == [first]


@pytest.mark.slow
async def test_a_start_that_hangs_is_given_up_and_tried_again_once(manage, monkeypatch):
    client = await manage(lambda: chain("talk"))
    await client.models("unload", "talk")
    with monkeypatch.context() as hanging:
        hanging.setattr(worker_process, "OMNIBUS", ["sh", "-c", "exec sleep 600"])
        hanging.setattr(worker_process, "MAX_LOAD_SECONDS", 0.2)
        for _ in range(3):
            with pytest.raises(OmnibusError, match="It did not load in"):
                await client.models("load", "talk")
        assert sum("_restart" in repr(task.get_coro()) for task in asyncio.all_tasks()) == 1
    await until(lambda: is_in_state(client, "talk", "ready"))


@pytest.mark.slow
async def test_a_reload_across_managers_is_all_or_nothing(manage):
    whole = chain("a")
    whole.pipelines |= chain("b").pipelines

    def only(name):
        return lambda: (
            whole.one_replica_of(name) if name in whole.workers else Stack(),
            whole.model_copy(deep=True),
        )

    async def limits():
        return [(card.name, card.load.max_jobs) for card in await client.discover(0.5) if card.is_model]

    _, client = await asyncio.gather(manage(only("b")), manage(only("a")))
    assert list(await states(client)) == ["a", "b"]
    whole.pipelines |= chain("a", max_jobs=3).pipelines | chain("new").pipelines
    with pytest.raises(OmnibusError, match=r"Nothing was changed\. No worker runs new"):
        await client.models("reload")
    assert await limits() == [("a", 64), ("b", 64)]

    del whole.pipelines["new"], whole.pipelines["b"]
    first = asyncio.create_task(client.models("reload"))
    await until(lambda: is_in_state(client, "a", "starting"))
    assert [each.model for each in await client.models("reload")] == ["a"]
    assert [each.model for each in await first] == ["a"]
    assert await limits() == [("a", 3)]


@pytest.mark.slow
async def test_a_removed_model_leaves_the_list_while_another_is_still_finishing(manage):
    stacks = [Stack(pipelines=chain("quick").pipelines | chain("slow").pipelines)]
    client = await manage(lambda: stacks[-1])
    (slow,) = [each for each in worker_processes() if "slow" in each.cmdline()]
    stacks.append(chain("new"))
    slow.suspend()
    try:
        reloading = asyncio.create_task(client.models("reload"))

        async def has_left():
            return await states(client) == {"new": "ready", "slow": "unloading"}

        await until(has_left)
    finally:
        slow.resume()
    assert [each.model for each in await reloading] == ["new"]


@pytest.mark.slow
async def test_a_reload_whose_leader_has_gone_is_undone(manage, monkeypatch):
    monkeypatch.setattr("omnibus_deploy.manager.reload._CHECK_SECONDS", 0.3)
    stacks = [chain("talk")]
    client = await manage(lambda: stacks[-1])
    before = worker_processes()
    stacks.append(chain("talk", max_jobs=3))
    (card,) = [card for card in await client.discover(0.5) if not card.is_model]
    for step in ("start_models", "start_pipelines"):
        with suppress(OmnibusError):  # On a slow machine it gives up before the worker has started.
            await send_order(client, card.subject, Order(order=step, id="nobody leads this"))
    await asyncio.to_thread(wait_until, lambda: worker_processes() == before)
    await client.models("unload", "talk")
    with pytest.raises(OmnibusError, match="messages"):  # The old worker wakes, and refuses this itself.
        await client.run("pipeline", "talk", {}).result()


@pytest.mark.slow
async def test_on_a_gpu_the_old_worker_leaves_before_the_new_one_starts(manage):
    class OnOneGpu(Planner):
        def plan(self, stack, named):
            plan = super().plan(stack, named)
            return replace(plan, workers=[replace(each, gpus=frozenset("0")) for each in plan.workers])

    stacks = [chain("talk")]
    client = await manage(lambda: stacks[-1], OnOneGpu)
    stacks.append(chain("talk", max_jobs=3))
    (old,), reloading = worker_processes(), asyncio.create_task(client.models("reload"))
    await asyncio.to_thread(wait_until, lambda: worker_processes() not in ([], [old]))
    assert old not in worker_processes()
    with pytest.raises(OmnibusError, match="messages"):  # It waits for the new worker, which refuses it.
        await client.run("pipeline", "talk", {}).result()
    assert [each.state for each in await reloading] == ["ready"]


class Gated:
    stage, capabilities, max_jobs = "tts", {}, 1

    def __init__(self):
        self.started, self.gate = asyncio.Event(), asyncio.Event()

    async def accept(self, fields, next_input):
        return self._job()

    async def _job(self):
        self.started.set()
        await self.gate.wait()
        yield End(result={"done": True})


@pytest.mark.parametrize(("signum", "is_cut"), [(signal.SIGUSR1, False), (signal.SIGTERM, True)])
async def test_an_unloading_worker_gives_a_request_all_the_time_that_it_needs(
    site, monkeypatch, signum, is_cut
):
    monkeypatch.setattr("omnibus_services.runtime.worker.DRAIN_SECONDS", 0.01)
    service = Gated()
    running = asyncio.create_task(Worker(Client(site.nats), [("gated", service)]).run())
    async with Client(site.nats) as client:
        while not await client.discover():
            await asyncio.sleep(0.02)
        request = asyncio.create_task(client.run("tts", "gated", {}).result())
        await service.started.wait()
        os.kill(os.getpid(), signum)
        await asyncio.wait([request], timeout=10 if is_cut else 0.5)
        service.gate.set()
        (outcome,) = await asyncio.gather(request, return_exceptions=True)
    await running
    assert isinstance(outcome, OmnibusError) if is_cut else outcome == {"done": True}


async def test_requests_for_an_unloaded_model_are_held_up_to_a_limit(site, monkeypatch):
    monkeypatch.setattr(held_requests, "MAX_HELD_REQUESTS", 2)
    worker = site.stand_in("tone")
    async with Client(site.nats) as client, publisher(site.nats) as bare:
        cards, woken = await client.discover(1), []
        worker.kill()
        held = HeldRequests(client, lambda: woken.append(True), lambda card: None)
        await held.open(cards)
        await asyncio.to_thread(wait_until, lambda: site.subscriptions().count("omnibus.run.tts.tone") == 1)
        huge = await bare.call("tts.tone", b"x" * (client.broker.max_payload - 20))
        assert (await huge.numbered())["code"] == "too_large"
        first, second, third = [await bare.call("tts.tone", {"input": "Hi."}) for _ in range(3)]
        assert (await third.numbered())["code"] == "overloaded"
        await first.subscription.unsubscribe()
        async with asyncio.timeout(10):
            while len(held) > 1:
                await asyncio.sleep(0.02)
        await asyncio.to_thread(worker.start)
        assert (await second.rest())[-1]["type"] == "end"
        assert (bool(woken), len(held)) == (True, 0)
        await held.close()
