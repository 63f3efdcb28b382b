"""A short request's first output on the default stack: alone, and beside a caller who fills its worker.

.venv/bin/python -m tests.benchmarks.fairness [unread] [paused] [batches] [realtime] [recordings] [flood]
"""

import argparse
import asyncio
import base64
import json
import socket
import tempfile
import time
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial
from pathlib import Path
from statistics import median

import httpx
from websockets.asyncio.client import connect

from omnibus import Client
from tests.benchmarks.listeners import listen
from tests.benchmarks.report import heading, ms, report
from tests.support.processes import Site
from tests.support.texts import EIGHT, SHORT, long_text

TEXT = long_text(1500)
SPEECH = {"model": "piper", "input": TEXT, "seed": 1, "response_format": "pcm"}


class Bench:
    """Each load is a context manager. On leaving it reads all its output, and checks that it is whole."""

    def __init__(self, site, http):
        self.site, self.http, self.gateway = site, http, site.gateway()

    async def speak(self, **fields):
        return (await self.http.post(self.gateway.speech, json=SPEECH | fields)).raise_for_status().content

    async def transcribe(self, file):
        form = {"data": {"model": "whisper"}, "files": {"file": file}}
        response = await self.http.post(f"{self.gateway.url}/v1/audio/transcriptions", **form)
        return response.raise_for_status().json()["text"]

    async def time_hello(self):
        return (await listen(self.gateway.port, "piper", "Hello.")).first_audio

    async def time_sentence(self):
        started = time.perf_counter()
        await self.transcribe(self.sentence)
        return time.perf_counter() - started

    async def wait_for_pauses(self, count):
        async with Client(self.site.nats) as client, asyncio.timeout(55):
            while not any(card.load.paused >= count for card in await client.discover()):
                await asyncio.sleep(0.2)

    @asynccontextmanager
    async def unread(self, count, **fields):
        whole = await self.speak(**fields)
        # Without this, a socket on loopback takes in minutes of audio.
        options = [(socket.SOL_SOCKET, socket.SO_RCVBUF, 2**16)]
        transport = httpx.AsyncHTTPTransport(
            socket_options=options, limits=httpx.Limits(max_connections=None)
        )
        async with httpx.AsyncClient(transport=transport, timeout=None) as http:
            resume = asyncio.Event()

            async def read_late():
                async with http.stream("POST", self.gateway.speech, json=SPEECH | fields) as response:
                    await resume.wait()
                    return len(await response.raise_for_status().aread())

            readers = asyncio.gather(*(read_late() for _ in range(count)))
            await self.wait_for_pauses(count)
            yield
            resume.set()
            assert await readers == [len(whole)] * count

    @asynccontextmanager
    async def batches(self):
        whole, body = await self.speak(), SPEECH | {"items": [{"input": TEXT}] * 8}
        replies = asyncio.gather(
            *(self.http.post(f"{self.gateway.speech}/batch", json=body) for _ in range(2))
        )
        await asyncio.sleep(3)
        yield
        assert not replies.done()
        results = [result for reply in await replies for result in reply.json()["results"]]
        assert [len(base64.b64decode(result["audio_data"])) for result in results] == [len(whole)] * 16

    @asynccontextmanager
    async def realtime(self):
        message = {"type": "message", "role": "user", "content": [{"type": "input_text", "text": TEXT}]}
        url = f"ws://127.0.0.1:{self.gateway.port}/v1/realtime?model=piper"

        async def statuses(link):
            ends = []
            while len(ends) < 4:
                if (event := json.loads(await link.recv()))["type"] == "response.done":
                    ends.append(event["response"]["status"])
            return ends

        async with AsyncExitStack() as stack:
            links = [await stack.enter_async_context(connect(url, ping_interval=None)) for _ in range(4)]
            for link in links * 4:
                await link.send(json.dumps({"type": "response.create", "response": {"input": [message]}}))
            await self.wait_for_pauses(16)
            yield
            assert await asyncio.gather(*map(statuses, links)) == [["completed"] * 4] * 4

    @asynccontextmanager
    async def recordings(self):
        file = await self.speak(input=long_text(4000), response_format="mp3")
        whole = await self.transcribe(file)
        texts = asyncio.gather(*(self.transcribe(file) for _ in range(8)))
        await asyncio.sleep(5)
        yield
        assert not texts.done()
        assert all(abs(len(text) / len(whole) - 1) < 0.02 for text in await texts)


async def flood(bench):
    """Long work must not starve either: play one long stream while four clients loop a short request."""
    stream = asyncio.create_task(listen(bench.gateway.port, "piper", TEXT))

    async def loop_short():
        while not stream.done():
            await listen(bench.gateway.port, "piper", SHORT)

    heard, *_ = await asyncio.gather(stream, *(loop_short() for _ in range(4)))
    report(
        "Gaps in a long stream beside four clients with short requests", heard.gaps, "", "", 0, not heard.gaps
    )


async def sample(measure, count):
    times = []
    for _ in range(count):
        await asyncio.sleep(0.3)
        times.append(await measure())
    return times


async def main(site, names):
    async with httpx.AsyncClient(timeout=None) as http:
        site.worker("piper")
        bench = Bench(site, http)
        # At this sample rate the sockets fill sooner, so that all 80 pause within the minute that they have.
        eighty = partial(bench.unread, 80, input=long_text(300), sample_rate=192_000)
        loads = {
            "unread": ("16 connections that do not read", partial(bench.unread, 16), bench.time_hello, 15),
            "paused": ("80 paused readers", eighty, bench.time_hello, 15),
            "batches": ("two batches of long texts", bench.batches, bench.time_hello, 25),
            "realtime": ("four unread realtime sockets", bench.realtime, bench.time_hello, 15),
            "recordings": ("eight long recordings", bench.recordings, bench.time_sentence, 8),
        }
        for name in names or ["flood", *loads]:
            if name == "flood":
                await flood(bench)
                continue
            title, load, measure, count = loads[name]
            if name == "recordings":
                site.worker("whisper", "--stack", "default")
                bench.sentence = await bench.speak(input=EIGHT[0], response_format="wav")
            alone = median(await sample(measure, count))
            async with load():
                times = await sample(measure, count)
            ratios = f"{median(times) / alone:.1f}x, worst {max(times) / alone:.1f}x"
            report(f"Beside {title}", ms(median(times)), ms(alone), ratios, "5x", max(times) <= 5 * alone)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("loads", nargs="*")
    heading("Alone")
    with tempfile.TemporaryDirectory() as folder, Site(Path(folder)) as site:
        asyncio.run(main(site, parser.parse_args().loads))
