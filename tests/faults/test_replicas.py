"""A request is refused only if no replica can take it, and costs at most two of them."""

import asyncio
import signal
from collections import Counter

import openai
import pytest

from tests.support.bare import publisher
from tests.support.processes import in_parallel

ONE_PLACE = ("--max-jobs", 1, "--max-queue", 0)


async def occupy(bare, **fields):
    call = await bare.call("tts.tone", {"input": "occupy", **fields})
    assert (await call.numbered())["type"] == "audio"


async def outcomes(bare, count, **request):
    """Send requests one after another, and count how they end."""
    ends = [(await (await bare.call("tts.tone", request)).rest())[-1] for _ in range(count)]
    return Counter(end.get("code", "end") for end in ends)


async def test_the_one_idle_replica_of_five_takes_every_request(site):
    in_parallel(*[lambda: site.stand_in("tone", *ONE_PLACE)] * 5)
    async with publisher(site.nats) as bare:
        for _ in range(4):
            await occupy(bare)
        assert await outcomes(bare, 40, input="a") == {"end": 40}
        await occupy(bare)
        assert await outcomes(bare, 2, input="a") == {"overloaded": 2}


async def test_a_voice_that_one_replica_has_is_served_by_it(site):
    in_parallel(*[lambda: site.stand_in("tone")] * 2)
    site.stand_in("tone", "--voice", "new", *ONE_PLACE)
    async with publisher(site.nats) as bare:
        assert await outcomes(bare, 30, input="a", voice="new") == {"end": 30}
        assert await outcomes(bare, 8, input="a", voice="nobody") == {"unknown_voice": 8}
        await occupy(bare, voice="new")
        assert await outcomes(bare, 8, input="a", voice="new") == {"overloaded": 8}


async def test_a_queued_request_comes_back_from_a_replica_that_lacks_its_voice(site):
    site.stand_in("tone", "--voice", "new", "--max-jobs", 1)
    async with publisher(site.nats) as bare:
        blocker = await bare.call("tts.tone", {"input": "occupy"})
        await blocker.numbered()
        call = await bare.call("tts.tone", {"input": "a", "voice": "new"})
        await asyncio.to_thread(site.stand_in, "tone")
        await asyncio.sleep(1)
        await blocker.tell(type="cancel")
        assert [frame["type"] for frame in await call.rest()] == ["audio", "end"]


@pytest.mark.parametrize("text", ["crash", "a slow crash"], ids=["before output", "after output"])
async def test_a_request_that_kills_its_worker_costs_two_replicas_even_with_openais_retries(site, text):
    gateway, *workers = in_parallel(site.gateway, *[lambda: site.stand_in("tone")] * 5)
    async with openai.AsyncOpenAI(base_url=f"{gateway.url}/v1", api_key="none") as client:
        with pytest.raises(openai.InternalServerError) as caught:
            await client.audio.speech.create(model="tone", voice="plain", input=text)
    assert (caught.value.status_code, caught.value.code) == (502, "worker_lost_twice")
    assert Counter(worker.popen.poll() for worker in workers) == {None: 3, -signal.SIGKILL: 2}


@pytest.mark.slow
async def test_a_request_that_kills_a_pipelines_stage_costs_two_replicas(site, http, tmp_path):
    (stack := tmp_path / "stack.toml").write_text('[pipelines.talk]\nthinker = "parrot"\ntts = "tone"\n')
    gateway, _, _, *workers = in_parallel(
        site.gateway,
        lambda: site.worker("talk", "--stack", stack),
        lambda: site.stand_in("parrot"),
        *[lambda: site.stand_in("tone")] * 5,
    )
    messages = [{"role": "user", "content": "a slow crash now"}]
    body = {"model": "talk", "messages": messages, "modalities": ["text", "audio"]}
    response = await http.post(f"{gateway.url}/v1/chat/completions", json=body)
    assert response.json()["error"]["code"] == "worker_lost_twice"
    assert Counter(worker.popen.poll() for worker in workers) == {None: 3, -signal.SIGKILL: 2}
