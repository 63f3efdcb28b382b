"""A hang-up over HTTP, with the worker in this process so that its denoising steps can be counted."""

import asyncio
import threading
import time

import pytest

from omnibus import Client
from omnibus_services.runtime.worker import Worker
from tests.support.bare import publisher
from tests.support.processes import Site, health, wait_until
from tests.support.stable_audio import build_checkpoint, load_stage, watch_steps


@pytest.fixture(scope="module")
def front(tmp_path_factory):
    with Site(tmp_path_factory.mktemp("site")) as site:
        site.url = site.gateway().url
        yield site


@pytest.fixture(scope="module")
def stage():
    return load_stage(build_checkpoint())


@pytest.mark.parametrize("delivery", [{}, {"stream_format": "sse"}])
async def test_a_hang_up_stops_the_work_within_two_steps(front, stage, http, monkeypatch, delivery):
    def pace(rows):
        if len(steps) == 2:
            third_step.set()
            hung_up.wait(60)
        if len(steps) >= 2:
            time.sleep(0.7)  # A real model's step also takes longer than the hang-up travels.

    third_step, hung_up = threading.Event(), threading.Event()
    steps = watch_steps(monkeypatch, stage, pace)
    worker = asyncio.create_task(Worker(Client(front.nats), [("sound", stage)]).run())
    try:
        await asyncio.to_thread(wait_until, lambda: health(front.url) == 200)
        request = {"input": "Rain", "model": "sound", **delivery}
        posting = asyncio.create_task(http.post(f"{front.url}/v1/audio/generate", json=request))
        while not third_step.is_set():
            assert not posting.done(), posting.result().text
            await asyncio.sleep(0.01)
        posting.cancel()
        await asyncio.wait([posting])
        hung_up.set()
        async with publisher(front.nats) as bare:
            await bare.load_becomes(0, 0)
        assert len(steps) <= 3 + 2
    finally:
        hung_up.set()
        worker.cancel()
        await asyncio.wait([worker])
