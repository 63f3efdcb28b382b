"""A request that fails, stalls or overloads a worker does not affect the others."""

import asyncio
import hashlib
import time

import httpx
import pytest

from tests.support.texts import EIGHT, SHORT, long_text

pytestmark = pytest.mark.real_weights


@pytest.fixture
def speak(piper_site, http):
    return lambda text, **fields: http.post(
        piper_site.front.speech, json={"input": text, "seed": 1, **fields}
    )


@pytest.mark.parametrize("fields", [{}, {"stream_format": "audio"}, {"stream": True}])
async def test_a_model_that_raises_fails_that_request_alone(speak, bare, fields):
    expected = (await speak(EIGHT[0])).content
    first, failed, last = await asyncio.gather(speak(EIGHT[0]), speak("Fail.", **fields), speak(EIGHT[0]))
    error = failed.json()["error"]
    assert (failed.status_code, error["code"], error["type"]) == (500, "internal", "server_error")
    assert first.content == last.content == expected


async def test_a_late_failure_never_ends_like_a_whole_reply(piper_site, http, speak):
    text = "All is well. Now fail."
    assert (await speak(text)).status_code == 500
    with pytest.raises(httpx.RemoteProtocolError):
        await speak(text, stream_format="audio")
    lines = []
    with pytest.raises(httpx.RemoteProtocolError):
        async with http.stream(
            "POST", piper_site.front.speech, json={"input": text, "stream": True}
        ) as response:
            async for line in response.aiter_lines():
                lines.append(line)
    assert lines[-3] == "event: speech.audio.error"
    assert '"partial_audio": true' in lines[-2]


async def test_more_requests_than_the_queue_holds_get_a_429(speak, bare):
    running = [await bare.call("tts.piper", {"input": "occupy"}) for _ in range(2)]
    held = [asyncio.create_task(speak(SHORT)) for _ in range(4)]
    await bare.load_becomes(2, 4)
    refused = await speak(SHORT)
    assert (refused.status_code, refused.headers["retry-after"]) == (429, "1")
    assert refused.json()["error"]["code"] == "overloaded"
    for call in running:
        await call.subscription.unsubscribe()
    assert [response.status_code for response in await asyncio.gather(*held)] == [200] * 4


@pytest.mark.slow
async def test_a_reader_that_stalls_for_20_s_loses_nothing_and_blocks_no_other(piper_site, http, speak, bare):
    # At this rate and pace it is 70 MB, far more than any socket's buffers hold.
    request = {"response_format": "pcm", "sample_rate": 192_000, "speed": 0.5}
    text, worker, gateway = long_text(1500), piper_site.piper, piper_site.front
    whole = (await speak(text, **request)).content
    assert len(whole) > 60e6
    before = worker.megabytes, gateway.megabytes

    async with http.stream("POST", gateway.speech, json={"input": text, "seed": 1, **request}) as response:
        chunks = response.aiter_bytes()
        digest = hashlib.sha256(await anext(chunks))
        deadline = time.monotonic() + 16
        while time.monotonic() < deadline:
            await asyncio.sleep(1)
            # If this waited for the stalled stream, that would expire first, and its digest would be wrong.
            assert (await speak(SHORT)).status_code == 200
        used = worker.cpu_seconds
        await asyncio.sleep(4)
        assert worker.cpu_seconds - used < 0.3
        assert await bare.counts("running", "queued", "paused") == (0, 0, 1)
        assert worker.megabytes - before[0] < 30
        assert gateway.megabytes - before[1] < 15
        async for chunk in chunks:
            digest.update(chunk)
    assert digest.digest() == hashlib.sha256(whole).digest()


async def test_a_crash_of_the_phonemizer_fails_one_request_alone(piper_site, speak, bare):
    expected = (await speak(SHORT)).content
    (phonemizer,) = piper_site.piper.system.children()
    phonemizer.suspend()
    doomed = asyncio.create_task(speak(SHORT))
    await bare.load_becomes(1, 0)
    await asyncio.sleep(0.2)
    other = asyncio.create_task(speak(SHORT))
    await bare.load_becomes(2, 0)
    phonemizer.kill()
    assert (await doomed).json()["error"]["code"] == "internal"
    assert (await other).content == expected
