"""No caller keeps the others from a worker, and long work yields to short."""

import asyncio

import pytest

from omnibus import Audio, Client
from tests.support.bare import publisher
from tests.support.processes import wait_until
from tests.support.sound import samples_of
from tests.support.stand_ins import PCM, WORD

# This is long by its bytes, and keeps its admission slot after one word.
LONG_AND_BUSY = "occupy " + "a " * 300


async def kinds_of(call):
    return [frame.get("code", frame["type"]) for frame in await call.rest()]


async def started(bare, **request):
    call = await bare.call("tts.tone", request)
    assert (await call.numbered())["type"] == "audio"
    return call


async def queued(bare, **request):
    call = await bare.call("tts.tone", request)
    assert await call.frame() == {"type": "wait"}
    return call


async def test_80_paused_readers_hold_no_place_and_all_finish_whole(site, http):
    site.stand_in("tone", "--max-jobs", 2, "--max-queue", 1)
    gateway = site.gateway()
    async with publisher(site.nats) as bare, Client(site.nats) as client, asyncio.TaskGroup() as group:
        resume = asyncio.Event()

        async def read_late(has_started):
            async with client.run("tts", "tone", {"input": "a " * 10}, window=1) as frames:
                first = await anext(frames)
                has_started.set()
                await resume.wait()
                return [first, *[frame async for frame in frames]]

        readers = []
        for count in range(1, 81):
            readers.append(group.create_task(read_late(has_started := asyncio.Event())))
            await has_started.wait()
            if count % 2 == 0:
                await bare.paused_becomes(count)
        response = await http.post(gateway.speech, json={"input": "a", "response_format": "pcm"})
        assert response.content == PCM
        resume.set()
    for reader in readers:
        assert [isinstance(frame, Audio) for frame in reader.result()] == [True] * 10 + [False]


async def test_a_job_that_waits_for_input_holds_no_place(site):
    site.stand_in("tone", "--max-jobs", 1, "--max-queue", 0)
    async with publisher(site.nats) as bare:
        idle = await bare.call("tts.tone", {"input": "", "more": True})
        await bare.paused_becomes(1)
        assert await kinds_of(await bare.call("tts.tone", {"input": "a"})) == ["audio", "end"]
        await idle.numbered()
        await idle.tell(type="input", seq=0, text="a b", last=True)
        assert await kinds_of(idle) == ["audio", "audio", "end"]


async def test_paused_jobs_are_bounded_and_the_longest_paused_goes(site):
    site.stand_in("tone", "--suspended-bytes", 2 * 2**20)
    async with publisher(site.nats) as bare:
        calls = []
        for count in (1, 2, 2):
            calls.append(await started(bare, input="a b c", window=1))
            await bare.paused_becomes(count)
        assert await kinds_of(calls[0]) == ["caller_stalled"]
        assert await bare.counts("running", "paused") == (0, 2)


@pytest.mark.parametrize("blocker", [{"input": LONG_AND_BUSY}, {"parts": True}], ids=["long", "uploading"])
async def test_a_short_request_takes_the_place_of_a_long_one_and_gives_it_back(site, blocker):
    site.stand_in("tone", "--max-jobs", 1)
    async with publisher(site.nats) as bare:
        await (await bare.call("tts.tone", blocker)).numbered()
        assert await kinds_of(await bare.call("tts.tone", {"input": "a"})) == ["audio", "end"]
        await bare.load_becomes(1, 0)


async def test_a_long_request_does_not_interrupt_another_of_its_length(site):
    site.stand_in("tone", "--max-jobs", 1)
    async with publisher(site.nats) as bare:
        await started(bare, input=LONG_AND_BUSY)
        second = await queued(bare, input=LONG_AND_BUSY, caller="other")
        assert [await second.frame() for _ in range(2)] == [{"type": "wait"}] * 2


async def test_long_work_finishes_whole_under_a_flood_of_short_requests(site):
    site.stand_in("tone", "--max-jobs", 1)
    async with Client(site.nats) as client:
        long = asyncio.create_task(samples_of(client.speak("tone", "slow a a a " * 8 + "a " * 300)))

        async def flood():
            served = 0
            while not long.done():
                await samples_of(client.speak("tone", "a"))
                served += not long.done()
            return served

        async with asyncio.timeout(30):
            assert sum(await asyncio.gather(*(flood() for _ in range(4)))) > 0
        assert len(await long) == 332 * len(WORD)


async def test_a_key_that_fills_the_worker_and_its_queue_does_not_keep_out_another(site, http):
    site.stand_in("tone", "--max-jobs", 2, "--max-queue", 2)
    gateway = site.gateway("--api-key", "greedy,modest")

    def speak(key, text):
        body, headers = {"input": text, "response_format": "pcm"}, {"Authorization": f"Bearer {key}"}
        return asyncio.create_task(http.post(gateway.speech, json=body, headers=headers))

    async with publisher(site.nats) as bare:
        greedy = [speak("greedy", "occupy") for _ in range(2)]
        await bare.load_becomes(2, 0)
        backlog = [speak("greedy", "a") for _ in range(2)]
        await bare.load_becomes(2, 2)
        assert (await speak("greedy", "a")).status_code == 429
        assert (await speak("modest", "a")).content == PCM
        for request in greedy:
            request.cancel()
        assert sorted(response.status_code for response in await asyncio.gather(*backlog)) == [200, 429]


async def test_queued_callers_take_turns(site):
    worker = site.stand_in("tone", "--max-jobs", 1)
    async with publisher(site.nats) as bare:
        blocker = await started(bare, input="occupy")
        names = ["a1", "a2", "a3", "b1", "b2", "c1"]
        calls = [await queued(bare, input="a", caller=name[0], request_id=f"held{name}") for name in names]
        await blocker.tell(type="cancel")
        for call in calls:
            await call.rest()
    wait_until(lambda: worker.output.count("=held") == 6)
    order = [line[-2:] for line in worker.output.splitlines() if "=held" in line]
    assert order == ["a1", "b1", "c1", "a2", "b2", "a3"]


async def test_a_full_worker_refuses_before_it_checks_a_request(site):
    site.stand_in("tone", "--max-jobs", 1, "--max-queue", 0)
    async with publisher(site.nats) as bare:
        await started(bare, input="occupy")
        assert await kinds_of(await bare.call("tts.tone", {"input": 7})) == ["overloaded"]
