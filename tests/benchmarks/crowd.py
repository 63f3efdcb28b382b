"""Qwen3-TTS 1.7B and VoxCPM2 through HTTP under load, on real-size random weights. It is meant for a GPU.

    .venv/bin/python -m tests.benchmarks.crowd [--small]

The targets are Qwen3-TTS's, on an H100.
"""

import argparse
import asyncio
import itertools
import random
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from statistics import median, quantiles

import torch
import uvloop

from tests.benchmarks.listeners import listen
from tests.benchmarks.report import heading, ms, report
from tests.families.qwen3_tts import checkpoint as qwen3_tts
from tests.families.voxcpm2 import checkpoint as voxcpm2
from tests.support.processes import Site
from tests.support.texts import PARAGRAPH

ARRIVALS_A_SECOND = 20


@dataclass(frozen=True)
class Load:
    alone: int  # This many requests are sent one after another.
    arrivals: int
    listeners: int
    seconds: float  # This is an utterance's length. A listener's is five times as long, like a segment.


async def measure(port, model, frame_rate, load, has_targets):
    numbers = itertools.count()

    async def speak(seconds, delay=0.0):
        await asyncio.sleep(delay)
        text = f"{next(numbers):04} {PARAGRAPH}"[: 5 + round(3 * seconds)]  # Here each letter is a token.
        return await listen(port, model, text, max_new_tokens=round(seconds * frame_rate), normalize=False)

    def row(what, figure, gaps, target, met):
        report(
            f"{model}: {what}",
            figure,
            "",
            "" if gaps is None else f"{gaps} gaps",
            *((target, met) if has_targets else ("none", None)),
        )

    wait = median([(await speak(load.seconds / 4)).first_audio for _ in range(load.alone)])
    row("first audio, alone", ms(wait), None, "under 25 ms", wait < 0.025)

    generator, span = random.Random(1), load.arrivals / ARRIVALS_A_SECOND
    heard = await asyncio.gather(
        *(speak(load.seconds, generator.uniform(0, span)) for _ in range(load.arrivals))
    )
    wait, gaps = quantiles([each.first_audio for each in heard], n=20)[-1], sum(each.gaps for each in heard)
    row(f"p95 of it, at {ARRIVALS_A_SECOND} requests a second", ms(wait), gaps, "under 40 ms", wait < 0.04)

    started = time.perf_counter()
    heard = await asyncio.gather(*(speak(5 * load.seconds) for _ in range(load.listeners)))
    pace, gaps = (
        sum(each.seconds for each in heard) / (time.perf_counter() - started),
        sum(each.gaps for each in heard),
    )
    row(
        f"real time, with {load.listeners} listeners",
        f"{pace:.1f} x",
        gaps,
        "300 x, no gap",
        pace >= 300 and not gaps,
    )


def main(small):
    models = {
        "Qwen3-TTS": (qwen3_tts, "1b7", 12.5, Load(30, 400, 64, 4)),
        "VoxCPM2": (voxcpm2, "2b", 6.25, Load(10, 60, 64, 4)),
    }
    if torch.cuda.is_available():
        print(torch.cuda.get_device_name(), end=" with ")
    heading("", ("torch",))
    for name, (family, size, frame_rate, load) in models.items():
        with tempfile.TemporaryDirectory() as temporary, Site(Path(temporary)) as site:
            folder = family.checkpoint(site.folder / "checkpoint", size="tiny" if small else size, ends=False)
            site.worker(folder, "--served-model-name", name, "--max-queue", load.arrivals)
            uvloop.run(
                measure(
                    site.gateway().port,
                    name,
                    frame_rate,
                    Load(2, 4, 4, 0.64) if small else load,
                    family is qwen3_tts,
                )
            )


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument(
        "--small", action="store_true", help="Tiny models and a few requests, for any device."
    )
    main(parser.parse_args().small)
