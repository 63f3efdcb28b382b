"""Three brokers, two gateways, two speech workers and two voices services, under traffic and faults.

.venv/bin/python -m tests.benchmarks.chaos [faults] [moving] [memory] [--seconds 600]
"""

import argparse
import asyncio
import hashlib
import random
import signal
import sys
import tempfile
import time
from collections import Counter, defaultdict
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass
from itertools import count, cycle, product
from pathlib import Path

import httpx
import numpy as np

from omnibus import Audio, Client, OmnibusError
from omnibus.formats import FORMATS
from tests.benchmarks.listeners import listen
from tests.benchmarks.report import heading, ms, report
from tests.support.cluster import Cluster
from tests.support.processes import health, wait_until
from tests.support.recordings import hum, saved
from tests.support.texts import EIGHT

HANG_SECONDS = 45
UPLOAD_BYTES = 25 * 2**20
PAUSED = "paused speech"
PAUSED_READERS = 6  # These outnumber the workers' admission slots.
DELIVERIES = [{"stream": False}, {"stream_format": "audio"}, {"stream_format": "sse"}]


@dataclass
class Outcome:
    kind: str
    started: float
    ended: float
    result: str  # This is whole, failed, hung or wrong.


class Run:
    """`model` is `piper`, or the stand-in `tone`."""

    def __init__(self, cluster, model):
        self.cluster, self.model = cluster, model
        start = cluster.worker if model == "piper" else cluster.stand_in
        self.hang_file = cluster.folder / "hang"
        flags = () if model == "piper" else ("--hang-seconds", 2, "--hang-file", self.hang_file)
        cluster.stand_in("everything", "--name", "ears")
        self.parts = {
            "broker": cluster.brokers,
            "worker": [start(model, "--max-jobs", 2, *flags) for _ in range(2)],
            "voices": [cluster.worker("voices") for _ in range(2)],
            "gateway": [cluster.gateway() for _ in range(2)],
        }
        self.gateways = self.parts["gateway"]
        self.http = httpx.AsyncClient(timeout=None, limits=httpx.Limits(max_keepalive_connections=0))
        self.rng = random.Random(0)
        self.outcomes = []
        self.under_way = set()
        self.expected = {}  # This maps each request to the digest of its whole reply.
        # A voice may hold its acknowledged sample, or one from a later upload that failed.
        self.possible = defaultdict(set)
        self.acknowledged = set()
        self.recoveries = defaultdict(list)
        self.rolling = []  # Each rolling restart adds its start and its end.
        self._sample, self._upload_numbers = saved(hum(7, 48_000), 48_000), count()

    async def record(self, kind, work):
        started, work = time.monotonic(), asyncio.ensure_future(work)
        self.under_way.add(work)
        work.add_done_callback(self.under_way.discard)
        try:
            result = "whole" if await asyncio.wait_for(work, HANG_SECONDS) else "wrong"
        except TimeoutError:
            result = "hung"
        except (httpx.HTTPError, OmnibusError):
            result = "failed"
        self.outcomes.append(Outcome(kind, started, time.monotonic(), result))
        return result == "whole"

    async def speak(self, gateway, text, delivery):
        body = {"model": self.model, "input": text, "seed": 1, "response_format": "pcm"} | DELIVERIES[
            delivery
        ]
        audio = (await self.http.post(gateway.speech, json=body)).raise_for_status().content
        if body.get("stream_format") == "sse":  # The chunks' sizes depend on the load.
            pieces = [part.partition(b'"')[0] for part in audio.split(b'"audio": "')[1:]]
            audio = b"".join(pieces) + bytes([b"speech.audio.done" in audio])
        digest = hashlib.sha256(audio).digest()
        return self.expected.setdefault((text, delivery), digest) == digest

    async def read_with_a_pause(self, client):
        """Return whether a stream that is left unread for a while is whole."""
        digest, request = hashlib.sha256(), {"input": "Yes. No. Yes. No. Maybe.", "seed": 1, "dtype": "int16"}
        async with client.run("tts", self.model, request, window=1) as frames:
            async for frame in frames:
                if isinstance(frame, Audio):
                    digest.update(frame.samples.tobytes())
                await asyncio.sleep(self.rng.uniform(3, 12) if frame.seq == 0 else 0)
        return self.expected.setdefault("paused", digest.digest()) == digest.digest()

    async def transcribe_large(self, gateway):
        form = {"data": {"model": "ears"}, "files": {"file": bytes(UPLOAD_BYTES)}}
        response = await self.http.post(f"{gateway.url}/v1/audio/transcriptions", **form)
        return response.raise_for_status().json()["text"] == "a"

    async def upload(self, gateway, name):
        sample = self._sample[:-4] + next(self._upload_numbers).to_bytes(4)
        self.possible[name].add(digest := hashlib.sha256(sample).digest())
        form = {"data": {"name": name, "consent": "given"}, "files": {"audio_sample": sample}}
        (await self.http.post(f"{gateway.url}/v1/audio/voices", **form)).raise_for_status()
        self.possible[name] = {digest}
        self.acknowledged.add(name)
        return True

    async def check(self, client, name):
        try:
            return (
                hashlib.sha256((await client.voices("get", name=name))["audio_sample"]).digest()
                in self.possible[name]
            )
        except OmnibusError as error:
            if error.code in ("voice_not_found", "internal"):
                print(time.strftime("%X"), error.message, file=sys.stderr)
                return False
            raise

    async def traffic(self, texts, stop):
        async def listener():
            while not stop.is_set():
                request = (
                    self.rng.choice(self.gateways),
                    self.rng.choice(texts),
                    self.rng.randrange(3),
                )
                await self.record("speech", self.speak(*request))
                await asyncio.sleep(self.rng.uniform(0.2, 1.5))

        async def uploader(names):
            async with Client(self.cluster.url("editor")) as client:
                while not stop.is_set():
                    name = self.rng.choice(names)
                    if name in self.acknowledged:
                        await self.record("voice", self.check(client, name))
                    await self.record("upload", self.upload(self.rng.choice(self.gateways), name))
                    await asyncio.sleep(0.5)

        async def paused_reader():
            async with Client(self.cluster.url("app")) as client:
                while not stop.is_set():
                    await self.record(PAUSED, self.read_with_a_pause(client))
                    await asyncio.sleep(0.5)

        async def large_uploader():
            while not stop.is_set():
                await self.record("large upload", self.transcribe_large(self.rng.choice(self.gateways)))
                await asyncio.sleep(3)

        await asyncio.gather(
            *(listener() for _ in range(4)),
            *(paused_reader() for _ in range(PAUSED_READERS)),
            *(large_uploader() for _ in range(2)),
            uploader(["one"]),
            uploader([f"v{n}" for n in range(40)]),
        )

    async def full_service(self, text):
        """Wait until speech and an upload have worked through each gateway, in one round."""
        async with asyncio.timeout(120):
            while not all(
                await asyncio.gather(
                    *(self.record("speech", self.speak(gateway, text, 1)) for gateway in self.gateways * 2),
                    *(
                        self.record("upload", self.upload(gateway, f"probe{gateway.port}"))
                        for gateway in self.gateways
                    ),
                )
            ):
                await asyncio.sleep(0.1)

    async def hang(self, worker):
        """Make a call of the worker's model hang, and wait until the worker has given up."""
        if self.model == "piper":
            (phonemizer,) = worker.system.children()
            phonemizer.suspend()
        else:
            self.hang_file.with_suffix(f".{worker.popen.pid}").touch()
        assert await asyncio.to_thread(worker.popen.wait, HANG_SECONDS) == 1

    async def fault(self, how, kind, part, text, down_seconds):
        if (how, kind) == ("restart", "worker") and self.under_way:
            await asyncio.wait(self.under_way)  # Paused readers have yet to learn of the last fault.
        began = time.monotonic()
        print(time.strftime("%X"), how, kind, self.parts[kind].index(part), file=sys.stderr)
        if how == "hang":
            await self.hang(part)
        else:
            part.signal({"kill": signal.SIGKILL, "pause": signal.SIGSTOP, "restart": signal.SIGTERM}[how])
        if how == "kill" and kind != "gateway":
            await self.full_service(text)
        served_at = time.monotonic()
        await asyncio.sleep(0 if how == "restart" else began + down_seconds - served_at)
        if how == "kill" and kind != "gateway":
            # A paused reader learns of a failure only when it reads again.
            failures = [
                each.ended for each in self.outcomes if each.result != "whole" and each.kind != PAUSED
            ]
            self.recoveries[kind].append(max([served_at, *failures]) - began)
        if how == "pause":
            part.signal(signal.SIGCONT)
        else:
            await asyncio.to_thread(part.popen.wait)
            part.start()
            await asyncio.to_thread(part.ready)
        if kind == "gateway":
            await asyncio.to_thread(wait_until, lambda: health(part.url) == 200)
        elif kind == "broker":
            await self.caught_up()
        await self.full_service(text)
        if (how, kind) == ("restart", "worker"):
            self.rolling.append((began, time.monotonic()))
            if self.under_way:  # Otherwise the next fault's failures would be blamed on the restart.
                await asyncio.wait(self.under_way)

    async def caught_up(self):
        """Wait until the bucket has its three copies again."""
        async with asyncio.timeout(120):
            while True:
                await asyncio.sleep(1)
                with suppress(Exception):
                    async with Client(self.cluster.nats) as client:
                        peers = (
                            await client.broker.jetstream().stream_info("KV_omnibus-voices")
                        ).cluster.replicas
                    if [peer.current and peer.active < 1.5e9 for peer in peers] == [True, True]:
                        return

    async def faults(self, plan, seconds, down_seconds):
        """Cycle through `plan`, at least once, until the time is up. Return the counts that must be 0."""
        texts = EIGHT[:3] if self.model == "piper" else ["a b", "a slow b slow", "slow " * 5]
        await self.full_service(texts[0])
        for text, delivery in product(texts, range(3)):
            await self.speak(self.gateways[0], text, delivery)
        self.outcomes.clear()
        stop, deadline, self.done = asyncio.Event(), time.monotonic() + seconds, Counter()
        traffic = asyncio.create_task(self.traffic(texts, stop))
        for number, (how, kind, index) in enumerate(cycle(plan)):
            if number >= len(plan) and time.monotonic() > deadline:
                break
            await asyncio.sleep(1)
            await self.fault(how, kind, self.parts[kind][index], texts[0], down_seconds)
            self.done[how] += 1
        stop.set()
        await traffic
        async with Client(self.cluster.nats) as client:
            listed = set((await client.voices("list"))["voices"])
            lost = [
                name for name in self.acknowledged if name not in listed or not await self.check(client, name)
            ]
        bad = [each for each in self.outcomes if each.result != "whole"]
        return {
            "Requests that hang, or end cut but look whole": sum(
                each.result == "hung" or (each.result == "wrong" and each.kind != "voice") for each in bad
            ),
            "Acknowledged voices lost or torn": len(lost)
            + sum((each.kind, each.result) == ("voice", "wrong") for each in bad),
            "Requests failed by a rolling restart of the workers": sum(
                start < each.started < end or start < each.ended < end
                for each in bad
                for start, end in self.rolling
            ),
        }


async def faults(cluster, seconds):
    run = Run(cluster, "piper")
    plan = [
        (how, kind, n)
        for how in ("kill", "restart", "pause")
        for kind, parts in run.parts.items()
        for n in range(len(parts))
    ]
    plan += [("hang", "worker", n) for n in range(2)]
    for measure, number in (await run.faults(plan, seconds, down_seconds=12)).items():
        report(measure, number, "", number, 0, number == 0)
    for kind, times in run.recoveries.items():
        figures = ", ".join(f"{each:.1f}" for each in times)
        report(
            f"Back to full service after a kill: {kind}",
            f"{figures} s",
            "",
            f"{max(times):.1f} s",
            "10 s",
            max(times) <= 10,
        )
    print(dict(run.done), sorted(Counter((each.kind, each.result) for each in run.outcomes).items()))
    print(f"The slowest request took {max(each.ended - each.started for each in run.outcomes):.1f} s.")


async def moving(cluster, _):
    for node in (0, 1):
        cluster.stand_in("tone", "--max-jobs", 1, nats=cluster.url("stack", node))
    gateway, waits = cluster.gateway(), {False: [], True: []}
    await asyncio.sleep(5)  # The queue has to elect its leaders.
    async with Client(cluster.nats) as client:
        for one_full in (False, True) * 5:
            async with AsyncExitStack() as blocking:
                if one_full:
                    await anext(
                        await blocking.enter_async_context(client.run("tts", "tone", {"input": "occupy"}))
                    )
                for _ in range(60):
                    await asyncio.sleep(0.025)
                    waits[one_full].append((await listen(gateway.port, "tone", "a")).first_audio)
    idle, busy = (np.percentile(waits[each], 95) for each in (False, True))
    measure = "Short requests while one of two workers is full: p95"
    report(measure, ms(busy), f"idle: {ms(idle)}", f"+{ms(busy - idle)}", "+20 ms", busy - idle <= 0.02)


async def memory(cluster, _):
    run, words = Run(cluster, "piper"), " ".join(EIGHT).split()
    rng = run.rng

    async def one():
        gateway, roll = rng.choice(run.gateways), rng.random()
        body = {
            "model": "piper",
            "input": " ".join(rng.choices(words, k=rng.choice([1, 2, 3, 5, 12]))),
            "response_format": rng.choice([name for name in FORMATS if not FORMATS[name].fixed_rate]),
            "speed": rng.choice([1, 1, 0.8, 1.5]),
            "sample_rate": rng.choice([None, 16_000, 48_000]),
        } | rng.choice(DELIVERIES)
        if roll < 0.05:
            await run.upload(gateway, f"v{rng.randrange(10)}")
        elif roll < 0.1:
            await run.http.get(gateway.url + rng.choice(["/v1/audio/voices", "/metrics", "/v1/models"]))
        elif roll < 0.2:
            wrong = {rng.choice(["voice", "model", "speed"]): f"wrong{roll}"}
            assert (await run.http.post(gateway.speech, json=body | wrong)).is_client_error
        elif roll < 0.3:
            with suppress(httpx.TimeoutException):  # The timeout is a hang-up.
                await run.http.post(gateway.speech, json=body, timeout=0.03)
        else:
            (await run.http.post(gateway.speech, json=body)).raise_for_status()

    async def after(requests):
        async def caller():
            for _ in range(requests // 4):
                await one()

        await asyncio.gather(*(caller() for _ in range(4)))
        await asyncio.sleep(2)
        return {kind: np.array([part.megabytes for part in parts]) for kind, parts in run.parts.items()}

    early, late = await after(200), await after(1800)
    for kind in run.parts:
        growth, sizes = (
            max(late[kind] / early[kind]) - 1,
            [", ".join(f"{n:.0f}" for n in at[kind]) for at in (late, early)],
        )
        report(
            f"Memory after 2,000 requests: {kind}",
            f"{sizes[0]} MB",
            f"after 200: {sizes[1]} MB",
            f"{growth:+.1%}",
            "+10%",
            growth <= 0.1,
        )


if __name__ == "__main__":
    measures = {measure.__name__: measure for measure in (faults, moving, memory)}
    parser = argparse.ArgumentParser()
    parser.add_argument("measures", nargs="*", help=f"of: {', '.join(measures)}")
    parser.add_argument("--seconds", type=float, default=300)
    parser.add_argument("--keep", type=Path, help="a folder for the logs")
    flags = parser.parse_args()
    heading("Against", ["nats-py"])
    for name in flags.measures or measures:
        with tempfile.TemporaryDirectory() as scratch:
            (folder := (flags.keep or Path(scratch)) / name).mkdir(parents=True)
            with Cluster(folder) as cluster:
                asyncio.run(measures[name](cluster, flags.seconds))
