"""Measures Omnibus through HTTP against the piper-tts library, on the same voice and the same cores.

.venv/bin/python -m tests.benchmarks.speech [--rounds N] [--streams N] [MEASURE ...]
"""

import argparse
import asyncio
import random
import re
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing, suppress
from itertools import cycle, islice
from pathlib import Path
from statistics import median, quantiles

import av
import httpx
import onnxruntime
from piper import PiperVoice

from omnibus import Client
from omnibus_services.spec import ModelSpec
from omnibus_services.tts.piper.files import fetch
from omnibus_services.tts.stage import SpeechStage
from tests.benchmarks.listeners import Heard, listen
from tests.benchmarks.report import heading, ms, report
from tests.support.processes import Site
from tests.support.sound import decode
from tests.support.stand_ins import Tone
from tests.support.texts import EIGHT, PARAGRAPH, SENTENCE, SHORT, long_text

MEASURES = (
    "first_audio",
    "six_listeners",
    "throughput",
    "random_arrivals",
    "short_beside_long",
    "formats",
    "relay",
)


def library(threads_a_job=None):
    (files,) = fetch(ModelSpec("piper", "piper")).values()
    voice = PiperVoice.load(files.graph, files.config)
    if threads_a_job:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads_a_job
        voice.session = onnxruntime.InferenceSession(files.graph, options)
    library_speaks(voice, [SENTENCE], 1)
    return voice


def library_speaks(voice, texts, threads):
    def speak(text):
        heard = Heard()
        for chunk in voice.synthesize(text):
            heard.note(chunk.audio_int16_array, chunk.sample_rate)
        return heard

    with ThreadPoolExecutor(threads) as pool:
        results = list(pool.map(speak, texts))
    time.sleep(0.3)  # Its threads spin for a while after a run.
    return results


def audio_per_second(heard):
    return sum(h.seconds for h in heard) / (
        max(h.ended_at for h in heard) - min(h.requested_at for h in heard)
    )


class Benchmark:
    def __init__(self, gateway, streams, rounds):
        self.gateway, self.streams, self.rounds = gateway, streams, rounds
        self.peer = library()
        self.capacity = None

    def ours(self, texts, at_once=1, model="piper"):
        async def run():
            slots = asyncio.Semaphore(at_once)

            async def one(text):
                async with slots:
                    return await listen(self.gateway.port, model, text)

            return await asyncio.gather(*map(one, texts))

        return asyncio.run(run())

    def first_audio(self):
        rounds = [
            (*self.ours([SENTENCE]), *library_speaks(self.peer, [SENTENCE], 1))
            for _ in range(5 * self.rounds)
        ]
        ours, peer = (median(heard.first_audio for heard in side) for side in zip(*rounds, strict=True))
        report(
            "First audio, 25 words", ms(ours), ms(peer), f"{ours / peer:.2f} x", "0.2 x", ours <= 0.2 * peer
        )
        ours, peer = (median(heard.took for heard in side) for side in zip(*rounds, strict=True))
        report(
            "Last audio of the same, alone", ms(ours), ms(peer), f"{ours / peer:.2f} x", "1.0 x", ours <= peer
        )

    def six_listeners(self):
        six = [PARAGRAPH] * 6
        rounds = [(self.ours(six, 6), library_speaks(self.peer, six, 6)) for _ in range(5)]
        ours, peer = (
            median(max(h.first_audio for h in heard) for heard in side) for side in zip(*rounds, strict=True)
        )
        gaps = sum(h.gaps for heard, _ in rounds for h in heard)
        result, met = f"{ours / peer:.2f} x, {gaps} gaps", ours <= 0.4 * peer and not gaps
        report("Six at once, slowest first audio", ms(ours), ms(peer), result, "0.4 x, no gap", met)

    def throughput(self):
        texts = [PARAGRAPH] * 12
        single = library(threads_a_job=1)
        peers = [("default", self.peer, threads) for threads in (1, 2, 6)]
        peers += [("single-threaded", single, threads) for threads in (2, 6)]
        rates = {}
        for _ in range(self.rounds):
            rates.setdefault("ours", []).append(audio_per_second(self.ours(texts, 6)))
            for session, voice, threads in peers:
                heard = library_speaks(voice, texts[: min(2 * threads, 6)], threads)
                rates.setdefault(f"{threads} threads, {session} session", []).append(audio_per_second(heard))
        self.capacity = median(rates.pop("ours"))
        best, setting = max((median(runs), name) for name, runs in rates.items())
        ratio = self.capacity / best
        peer = f"{best:.1f} ({setting})"
        report(
            "Seconds of audio a second",
            f"{self.capacity:.1f}",
            peer,
            f"{ratio:.2f} x",
            "1.2 x",
            ratio >= 1.2,
        )

    def random_arrivals(self):
        rng = random.Random(0)
        kinds = [SENTENCE, PARAGRAPH, SHORT, *EIGHT[:3], f"{SHORT} {SENTENCE}"]
        mean_seconds = sum(heard.seconds for heard in self.ours(kinds)) / len(kinds)
        capacity = self.capacity or audio_per_second(self.ours([PARAGRAPH] * 12, 6))

        # This is a Poisson process given its count, so the load is 60% in every run, not only on average.
        duration = self.streams * mean_seconds / (0.6 * capacity)

        async def arrive(text):
            await asyncio.sleep(rng.uniform(0, duration))
            return await listen(self.gateway.port, "piper", text)

        async def run():
            return await asyncio.gather(*map(arrive, islice(cycle(kinds), self.streams)))

        heard = asyncio.run(run())
        whole, firsts = sum(not h.gaps for h in heard), [h.first_audio for h in heard]
        ours = f"first audio {ms(median(firsts))}, p95 {ms(quantiles(firsts, n=20)[-1])}"
        result = f"{whole} of {len(heard)} without a gap"
        measure = f"Random arrivals at {audio_per_second(heard) / capacity:.0%} of capacity"
        report(measure, ours, "", result, "99%", whole >= 0.99 * len(heard))

    def short_beside_long(self):
        alone = median(heard.first_audio for heard in self.ours([SHORT] * 20))

        async def run():
            long, firsts = asyncio.create_task(listen(self.gateway.port, "piper", long_text(4000))), []
            while not long.done():
                await asyncio.sleep(0.4)
                firsts.append((await listen(self.gateway.port, "piper", SHORT)).first_audio)
            return firsts[:-1]

        firsts = asyncio.run(run())
        ours, result = f"{ms(median(firsts))}; alone, {ms(alone)}", f"{median(firsts) / alone:.2f} x"
        result += f", worst {max(firsts) / alone:.2f} x"
        report("A short request beside 4,000 characters", ours, "", result, "3 x", max(firsts) <= 3 * alone)

    def formats(self):
        def first_decodable(http, name):
            request = {"input": SENTENCE, "model": "piper", "seed": 1, "response_format": name}
            data, started = b"", time.perf_counter()
            with http.stream("POST", self.gateway.speech, json=request) as response:
                for chunk in response.iter_raw():
                    data, took = data + chunk, time.perf_counter() - started
                    with suppress(av.FFmpegError, ValueError):
                        if name == "pcm" or decode(data, name)[0].size:
                            break
            time.sleep(0.3)  # This lets the cancelled job finish its last chunk.
            return took

        names = ("pcm", "mp3", "opus", "aac")
        with httpx.Client() as http:
            rounds = [{name: first_decodable(http, name) for name in names} for _ in range(15)]
        later = {name: median(times[name] - times["pcm"] for times in rounds) for name in names[1:]}
        ours, worst = (
            ", ".join(f"{name} {ms(seconds)}" for name, seconds in later.items()),
            max(later.values()),
        )
        report("First decodable audio, after pcm's", ours, "", ms(worst), "40 ms", worst <= 0.04)

    def relay(self):
        """Time a model that costs nothing, through HTTP and then in this process."""

        async def pair(stage):
            served = (await listen(self.gateway.port, "tone", "word")).first_audio
            started = time.perf_counter()
            async with aclosing(await stage.accept({"input": "word", "dtype": "int16"}, None)) as frames:
                await anext(frames)
                return served, time.perf_counter() - started

        async def run():
            stage = SpeechStage(Tone(), Client())
            return [await pair(stage) for _ in range(1000)]

        served, direct = map(median, zip(*asyncio.run(run()), strict=True))
        ours, added = f"{ms(served)}; in one process, {ms(direct)}", served - direct
        report("Gateway and broker add to first audio", ours, "", ms(added), "5 ms", added <= 0.005)
        status = Path(f"/proc/{self.gateway.popen.pid}/status").read_text()
        peak = int(re.search(r"VmHWM:\s*(\d+)", status)[1]) * 1024 / 1e6
        report("The gateway's peak memory", f"{peak:.0f} MB", "", f"{peak:.0f} MB", "150 MB", peak < 150)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measures", nargs="*", metavar="MEASURE", help=", ".join(MEASURES))
    parser.add_argument("--streams", type=int, default=300, help="of random arrivals")
    parser.add_argument(
        "--rounds", type=int, default=3, help="of throughput; lone requests get five times as many"
    )
    flags = parser.parse_args()
    for name in set(flags.measures) - set(MEASURES):
        parser.error(f"There is no measure {name!r}.")
    heading("piper-tts")
    with tempfile.TemporaryDirectory() as folder, Site(Path(folder)) as site:
        site.worker("piper")
        site.stand_in("tone")
        benchmark = Benchmark(site.gateway(), flags.streams, flags.rounds)
        benchmark.ours([PARAGRAPH] * 2, 2)
        for measure in flags.measures or MEASURES:
            getattr(benchmark, measure)()


if __name__ == "__main__":
    main()
