"""Qwen3-TTS and VoxCPM2 through HTTP on a CPU, beside the reference libraries, on real-size random weights.

    .venv/bin/python -m tests.benchmarks.frames PYTHON [--only qwen3_tts voxcpm2]

PYTHON is that of an environment with those libraries (docs/testing.md).
"""

import argparse
import asyncio
import tempfile
import time
from pathlib import Path
from statistics import median

from tests.benchmarks.listeners import listen
from tests.benchmarks.report import heading, ms, report
from tests.families.qwen3_tts import checkpoint as qwen3_tts
from tests.families.voxcpm2 import checkpoint as voxcpm2
from tests.parity.recorded import run_reference_library
from tests.support.processes import Site
from tests.support.texts import EIGHT

TEXT_TOKENS = 14  # A sentence of 4 s has this many. With these tokenizers, each letter is a token.


class Bench:
    def __init__(self, site, family, checkpoint, flags, **fields):
        self.family, self.checkpoint, self.flags, self.fields = family, checkpoint, flags, fields
        self.site, self.port = site, site.gateway().port

    async def ours(self, frames, *counts):
        """For each count, return the seconds that so many requests took at once, and one first audio."""
        worker = self.site.worker(self.checkpoint, "--served-model-name", "model", "--device", "cpu")
        figures = []
        for count in counts:
            started, requests = time.perf_counter(), self.requests(frames, count, len(figures))
            heard = await asyncio.gather(*(listen(self.port, "model", r.pop("input"), **r) for r in requests))
            figures.append((time.perf_counter() - started, heard[0].first_audio))
            assert len({round(each.seconds, 3) for each in heard}) == 1
            self.seconds = heard[0].seconds
        worker.kill()  # The two sides would not fit into memory together.
        return figures

    def theirs(self, frames, rate, *counts):
        batches = [self.requests(frames, count, number) for number, count in enumerate(counts)]
        warm_up = self.requests(2, 1, 0)
        sounds, seconds, library = run_reference_library(
            self.flags.python, f"{self.family}.library", self.checkpoint, [warm_up, *batches]
        )
        assert {round(len(sound) / rate, 3) for sound in sounds[1:]} == {round(self.seconds, 3)}
        return seconds[1:], library

    def requests(self, frames, count, number):
        """No text comes twice, since the prefix cache would spare its prefill."""
        texts = [
            f"{'ABCDEFGHIJKL'[number]}{letter}, {text}"
            for letter, text in zip("abcdefgh", EIGHT, strict=True)
        ]
        return [
            {"input": text[:TEXT_TOKENS], "max_new_tokens": frames, "seed": 1, **self.fields}
            for text in texts[:count]
        ]


def compare(measure, frames, ours, theirs, least):
    ratio = theirs / ours
    figures = (f"{frames / seconds:.2f}" for seconds in (ours, theirs))
    report(measure, *figures, f"{ratio:.2f} x", f"at least {least} x", ratio >= least)


async def bench_qwen3_tts(site, flags):
    checkpoint = qwen3_tts.checkpoint(site.folder / "checkpoint", size="0b6", ends=False)
    bench, frames, counts = (
        Bench(site, "qwen3_tts", checkpoint, flags, voice="ryan"),
        50,
        [1] * flags.rounds + [8],
    )
    *alone, (eight, _) = await bench.ours(frames, *counts)
    (*their_alone, their_eight), library = bench.theirs(frames, 24_000, *counts)
    (ours, first_audio), theirs = map(median, zip(*alone, strict=True)), median(their_alone)
    heading(library, ("torch",))
    compare("Qwen3-TTS 0.6B, frames a second", frames, ours, theirs, 2.2)
    ratio = first_audio / theirs
    report(
        "First audio of 4 s", ms(first_audio), ms(theirs), f"{ratio:.3f} x", "at most 0.05 x", ratio <= 0.05
    )
    compare("Frames a second, eight at once", 8 * frames, eight, their_eight, 2.5)


async def bench_voxcpm2(site, flags):
    checkpoint = voxcpm2.checkpoint(site.folder / "checkpoint", size="2b", ends=False)
    bench, frames = Bench(site, "voxcpm2", checkpoint, flags), 12
    (alone, first_audio), (four, _) = await bench.ours(frames, 1, 4)
    (theirs,), library = bench.theirs(frames, 48_000, 4)
    heading(library, ("torch",))
    compare("VoxCPM2, patches a second, four at once", 4 * frames, four, theirs, 1.5)
    print(f"\nAlone: {frames / alone:.2f} patches a second, and the first after {ms(first_audio)}.")


if __name__ == "__main__":
    families = {"qwen3_tts": bench_qwen3_tts, "voxcpm2": bench_voxcpm2}
    parser = argparse.ArgumentParser()
    parser.add_argument("python")
    parser.add_argument("--only", nargs="+", choices=families, default=families)
    parser.add_argument("--rounds", type=int, choices=range(1, 11), default=3)
    flags = parser.parse_args()
    for name in flags.only:
        with tempfile.TemporaryDirectory() as temporary, Site(Path(temporary)) as site:
            asyncio.run(families[name](site, flags))
