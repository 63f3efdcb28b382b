"""A voice that the model invents stays the same when its text moves to a worker in another dtype."""

import asyncio

import numpy as np
import pytest
import websockets

from omnibus import Audio, Client, OmnibusError
from omnibus.protocol.requests.speech import SpokenText
from omnibus.voice_continuity import VoiceContinuity
from tests.support.families import BY_NAME
from tests.support.responses import SocketClient
from tests.support.sound import read_wav
from tests.support.speaking import Speech, difference
from tests.support.tts_stages import tiny_checkpoint

SETTINGS = {"instructions": "Old.", "seed": 1}
FIRST, SECOND = "Good day.", "Go on."


def start_worker(site, dtype):
    checkpoint = tiny_checkpoint(BY_NAME["VoiceDesign"])
    return site.worker(checkpoint, "--served-model-name", "Some/Model", "--device", "cpu", "--dtype", dtype)


async def collect(stream):
    async with stream as frames:
        *audio, end = [frame async for frame in frames]
    return Speech([frame.samples for frame in audio], end)


def frames_of(speech):
    return SpokenText.model_validate(*speech.end.result["opening"]).frames


async def say_over(socket, text):
    await socket.send("input.text", text=text)
    await socket.send("input.done")
    (wav,) = (message for message in await socket.until("session.done") if isinstance(message, bytes))
    return read_wav(wav)[0]


@pytest.mark.slow
async def test_a_socket_keeps_its_voice_on_a_worker_in_another_dtype(site):
    """The samples are compared in float32, since in bfloat16 they depend on the timing of the chunks."""
    worker, url = start_worker(site, "bfloat16"), f"ws{site.gateway().url[4:]}/v1/audio/speech/stream"
    async with Client(site.nats) as client, websockets.connect(url, max_size=None) as connection:

        async def speak(text, **fields):
            return await collect(client.speak("some/model", text, **SETTINGS, **fields))

        await (socket := SocketClient(connection)).send("session.config", model="Some/Model", **SETTINGS)
        first = await speak(FIRST)
        assert len(await say_over(socket, FIRST)) == len(first.samples)

        await asyncio.to_thread(start_worker, site, "float32")
        worker.kill()
        carried = await speak(SECOND, opening=first.end.result["opening"])
        assert difference(await say_over(socket, SECOND), carried.samples) < 1e-4
        said_again = await speak(SECOND, opening=[FIRST])

    heard = frames_of(first)
    assert difference(frames_of(carried)[: len(heard)], heard) == 0
    # From the seed alone, this worker says the opening differently, and so continues in another voice.
    assert difference(frames_of(said_again)[: len(heard)], heard) > 0
    assert difference(said_again.samples, carried.samples) > 1e-2


async def test_overlapping_requests_wait_for_the_opening_even_after_one_has_failed(site):
    start_worker(site, "float32")
    async with Client(site.nats) as client, asyncio.timeout(60):
        narrator = VoiceContinuity()
        streams = (narrator.speak(client, "some/model", text, **SETTINGS) for text in (" ", FIRST, SECOND))
        refusal, first, second = await asyncio.gather(*map(collect, streams), return_exceptions=True)
        in_turn = client.speak("some/model", SECOND, opening=first.end.result["opening"], **SETTINGS)
        assert isinstance(refusal, OmnibusError)
        assert difference(second.samples, (await collect(in_turn)).samples) < 1e-4
        np.testing.assert_array_equal(narrator.opening[0].frames, frames_of(second))


async def test_requests_run_side_by_side_once_the_voice_is_settled(site):
    site.stand_in("tone")
    async with Client(site.nats) as client, asyncio.timeout(20):
        narrator = VoiceContinuity()
        await collect(narrator.speak(client, "tone", "One."))
        async with narrator.speak(client, "tone", "occupy") as unfinished:
            assert isinstance(await anext(unfinished), Audio)
            assert (await collect(narrator.speak(client, "tone", "Two."))).chunks
