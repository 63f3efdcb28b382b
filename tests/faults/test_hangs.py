"""A call of the model that never returns ends its worker, which can then be replaced."""

import asyncio
import signal

import psutil
import pytest

from omnibus import Client
from tests.support.bare import publisher
from tests.support.processes import health, sync_http, wait_until
from tests.support.sound import samples_of


@pytest.mark.parametrize(("word", "cause"), [("block", "been blocked for 1 s"), ("spin", "run for 2 s")])
async def test_a_hung_call_fails_every_request_and_ends_the_worker(site, word, cause):
    worker, gateway = site.stand_in("tone", "--hang-seconds", 1, "--max-jobs", 2), site.gateway()
    async with publisher(site.nats) as bare:
        calls = [await bare.call("tts.tone", {"input": text}) for text in (word, "slow " * 50, "a")]
        assert [(await call.rest())[-1]["code"] for call in calls] == ["worker_lost"] * 3
    assert worker.popen.wait(10) == 1
    assert cause in worker.output
    assert health(gateway.url) == 503


async def test_calls_that_are_slow_but_keep_returning_are_left_alone(site):
    site.stand_in("tone", "--hang-seconds", 1)
    async with Client(site.nats) as client:
        assert len(await samples_of(client.speak("tone", "slow " * 15))) == 15 * 4000


async def test_a_call_that_holds_the_gil_ends_a_worker_that_has_a_health_file(site, tmp_path):
    worker = site.stand_in("tone", "--hang-seconds", 1, "--health-file", tmp_path / "health")
    async with publisher(site.nats) as bare:
        await bare.call("tts.tone", {"input": "freeze"})
        assert await asyncio.to_thread(worker.popen.wait, 20) == 1


async def test_stopping_at_once_does_not_wait_for_a_hung_call(site):
    worker = site.stand_in("tone")
    async with publisher(site.nats) as bare:
        call = await bare.call("tts.tone", {"input": "a spin"})
        await call.numbered()
        worker.signal(signal.SIGTERM)
        wait_until(lambda: "Finishing" in worker.output)
        worker.signal(signal.SIGTERM)
        assert (await call.rest())[-1]["code"] == "worker_lost"
    assert worker.popen.wait(10) == 0


@pytest.mark.slow
@pytest.mark.real_weights
def test_serve_replaces_a_worker_whose_phonemizer_is_stopped(site):
    stack = site.serve("speech")
    (worker,) = [child for child in stack.system.children() if "piper" in child.cmdline()]
    (phonemizer,) = worker.children()
    phonemizer.suspend()

    def speak():
        return sync_http.post(f"{stack.url}/v1/audio/speech", json={"input": "Hello."}).status_code

    assert speak() in (502, 503)
    wait_until(lambda: speak() == 200)
    assert not worker.is_running()
    assert not phonemizer.is_running() or phonemizer.status() == psutil.STATUS_ZOMBIE
