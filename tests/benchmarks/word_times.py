"""Measures how true Piper's and Kokoro's word times are, and what they add to Piper's first audio.

.venv/bin/python -m tests.benchmarks.word_times [piper] [kokoro] [first_audio]

Whisper, the default transcriber, is the judge. It infers times from its attention, so wav2vec2, whose CTC
output has a letter for each 20 ms, gives a second opinion.
"""

import asyncio
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

import httpx

from omnibus import Client
from omnibus.transcripts import Transcript
from tests.benchmarks.report import heading, ms, report
from tests.support.checkpoints import kokoro as kokoro_files
from tests.support.processes import Site
from tests.support.texts import EIGHT, PARAGRAPH, SENTENCE
from tests.support.word_times import heard_by_wav2vec2, share_in_time, start_offsets, timed_speech, wav_of

TEXTS = [
    PARAGRAPH,
    " ".join(EIGHT[:4]),
    " ".join(EIGHT[4:]),
    "The ticket costs $30, or $12.50 for a child. We sold 1,250 of them in 2019, which was 15% more than the "
    "year before. Doors open at 7:30, and the last of the 48 buses leaves from gate 6.",
    'Dr. Lee looked out of the window for a while. "Is it 20 miles to the coast?" she asked. It was not: the '
    "map, printed in 1984, had left out a bridge, two villages and 300 acres of forest.",
    "Heat the oven to 180 degrees. Mix 3 eggs with 250 grams of flour, add a little salt, and let it rest "
    "for 45 minutes. If the top is still pale, turn it round and try again!",
]


async def accuracy(site, model):
    site.worker("openai/whisper-base", "--served-model-name", "whisper")
    async with Client(site.nats) as client:
        for speed in (1, 1.5):
            whisper, second, count = [], [], 0
            for text in TEXTS:
                samples, rate, words = await timed_speech(client, model, text, speed=speed, seed=1)
                fields = {"language": "en", "timestamp_granularities": ["word"]}
                async with client.transcribe("whisper", wav_of(samples, rate), **fields) as frames:
                    whisper += start_offsets(words, (await Transcript.of(frames)).words).values()
                heard = await asyncio.to_thread(heard_by_wav2vec2, samples, rate)
                second += start_offsets(words, heard).values()
                count += len(words)
            sides = [
                f"{share_in_time(offsets):.1%} of {len(offsets)}; median {median(offsets) * 1000:+.0f} ms"
                for offsets in (whisper, second)
            ]
            measure = f"{model.title()} at speed {speed}: starts within 150 ms, of {count} words"
            share = share_in_time(whisper)
            report(measure, *sides, f"{share:.1%}", "95%", share >= 0.95)


async def piper(site):
    site.worker("piper")
    await accuracy(site, "piper")


async def kokoro(site):
    site.worker(kokoro_files.checkpoint(site.folder / "kokoro"), "--served-model-name", "kokoro")
    await accuracy(site, "kokoro")


async def first_audio(site):
    site.worker("piper")
    url = site.gateway().speech

    async def measure(http, timed):
        request = {"model": "piper", "input": SENTENCE, "stream_format": "sse", "response_format": "pcm"}
        started, arrivals = time.perf_counter(), []
        async with http.stream("POST", url, json=request | {"word_timestamps": timed, "seed": 1}) as response:
            async for line in response.raise_for_status().aiter_lines():
                if "speech.audio.delta" in line:
                    arrivals.append(time.perf_counter() - started)
        return arrivals[0]

    async with httpx.AsyncClient(timeout=60) as http:
        rounds = [[await measure(http, timed) for timed in (True, False)] for _ in range(31)]
    timed, plain = map(median, zip(*rounds[1:], strict=True))
    ours = f"{ms(timed)}; without, {ms(plain)}"
    report(
        "Piper's first audio with word times",
        ours,
        "",
        f"{timed / plain - 1:+.1%}",
        "+10%",
        timed <= 1.1 * plain,
    )


if __name__ == "__main__":
    heading("Judged by wav2vec2")
    measures = {measure.__name__: measure for measure in (piper, kokoro, first_audio)}
    for name in sys.argv[1:] or measures:
        with tempfile.TemporaryDirectory() as folder, Site(Path(folder)) as site:
            asyncio.run(measures[name](site))
