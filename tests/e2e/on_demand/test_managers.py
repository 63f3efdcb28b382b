"""Managers by themselves, as each container of a compose stack runs one."""

import asyncio
import os
import signal
from contextlib import AsyncExitStack

import psutil
import pytest

from omnibus import Client, End, OmnibusError
from omnibus_deploy.logs import LogFormat, LogLevel
from omnibus_deploy.manager import memory
from omnibus_deploy.manager.manager import Manager
from omnibus_deploy.manager.plan import Planner
from omnibus_deploy.stack.config import ModelEntry, Stack
from omnibus_deploy.supervisor.process import Supervisor, child_environment
from omnibus_services.runtime import held_requests
from omnibus_services.runtime.held_requests import HeldRequests
from omnibus_services.runtime.worker import Worker
from tests.support.bare import publisher
from tests.support.processes import OMNIBUS, wait_until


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


@pytest.mark.slow
@pytest.mark.real_weights
async def test_the_model_that_is_idle_longest_makes_room_whichever_manager_has_it(site, monkeypatch):
    def workers():
        return [
            each
            for each in psutil.process_iter(["ppid", "cmdline"])
            if each.info["ppid"] == os.getpid() and (each.info["cmdline"] or [])[4:5] == ["worker"]
        ]

    def room_for_two(pools):
        """This stands for a small machine. Piper's first estimate is 160 MB, and it takes about 330."""
        counts.append(count := len(workers()))
        return dict.fromkeys(pools, {0: 400e6, 1: 400e6}.get(count, 0))

    counts = []
    monkeypatch.setattr(memory, "free_memory", room_for_two)
    async with AsyncExitStack() as running:

        async def manage(*names):
            client = await running.enter_async_context(Client(site.nats))
            stack = Stack(models={name: ModelEntry(source="piper", threads=1) for name in names})
            environment = child_environment(client, LogFormat.text, LogLevel.info)
            supervisor, planner = Supervisor(environment, LogFormat.text), Planner(None)
            running.push_async_callback(supervisor.close)
            manager = Manager(client, supervisor, planner, planner.plan(stack, stack))
            for step in reversed(manager.stop_steps):
                running.push_async_callback(step)
            await manager.start()
            return client

        client = await manage("a", "b")
        await client.speak("a", "Hi.").result()
        await manage("c")
        assert await states(client) == {"a": "ready", "b": "unloaded", "c": "ready"}
        await client.speak("b", "Hi.").result()
        assert await states(client) == {"a": "unloaded", "b": "ready", "c": "ready"}
    assert max(counts) == 2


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
        assert (len(woken), len(held)) == (2, 0)
        await held.close()
