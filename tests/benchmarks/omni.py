"""Measures HyperCLOVAX's decoders on a CPU against OmniServe's, on random weights of the default sizes.

.venv/bin/python -m tests.benchmarks.omni PYTHON CHECKOUT_OF_OMNISERVE [--blocks 2]

docs/testing.md describes the reference environment.
"""

import argparse
import asyncio
import json
import subprocess
import tempfile
import time
from pathlib import Path

from omnibus import Audio, Client, Progress
from tests.benchmarks.listeners import Heard
from tests.benchmarks.report import heading, report
from tests.support.checkpoints.hyperclovax import decoders
from tests.support.checkpoints.hyperclovax.thinker import thinker
from tests.support.processes import ROOT, Site

UNITS, UNITS_A_SECOND = list(range(300)), 50


async def arriving():
    started = time.perf_counter()
    for number, unit in enumerate(UNITS, 1):
        await asyncio.sleep(started + number / UNITS_A_SECOND - time.perf_counter())
        yield [unit]


async def speech(client, worker):
    """Return the time to first audio, and the worker's processor time."""
    heard, before = Heard(), worker.cpu_seconds
    async with client.run("audio-decoder", "model", {}, more=arriving()) as frames:
        async for frame in frames:
            if isinstance(frame, Audio):
                heard.note(frame.samples, frame.sample_rate)
    assert round(heard.seconds, 3) == 12
    return heard.first_audio, worker.cpu_seconds - before


async def vision_step(client):
    """Time the first step, which also pays for what is done once."""
    started = time.perf_counter()
    async with client.run("image-decoder", "model", {"codes": [0] * 729, "guidance_scale": 0}) as frames:
        assert isinstance(await anext(frames), Progress)
        return time.perf_counter() - started


async def ours(site, checkpoint):
    def worker(stage):
        return site.worker(checkpoint, "--stage", stage, "--served-model-name", "model", "--device", "cpu")

    async with Client(site.nats) as client:
        figures = await speech(client, worker("audio-decoder"))
        image_worker = worker("image-decoder")
        step = await vision_step(client)
        image_worker.kill()
    return *figures, step


def main(flags):
    with tempfile.TemporaryDirectory() as temporary, Site(Path(temporary)) as site:
        checkpoint = decoders.audio_decoder(thinker(site.folder / "checkpoint"), tiny=False)
        decoders.image_decoder(checkpoint, [flags.blocks], tiny=False)
        first_audio, compute, step = asyncio.run(ours(site, checkpoint))
        command = [
            flags.python,
            "-P",
            ROOT / "tests" / "parity" / "omniserve.py",
            flags.checkout,
            checkpoint,
            "time",
        ]
        theirs = json.loads(subprocess.check_output(command).splitlines()[-1])
    heading("OmniServe's modules", ("torch",))
    for measure, figure, peer, most in (
        ("First audio of 12 s", first_audio, len(UNITS) / UNITS_A_SECOND + theirs["pass"], 0.3),
        ("Processor time to decode it, streamed", compute, theirs["pass on the processor"], 2),
        (f"A vision step of {flags.blocks} blocks", step, theirs["step"], 1),
    ):
        report(
            measure,
            f"{figure:.1f} s",
            f"{peer:.1f} s",
            f"{figure / peer:.2f} x",
            f"at most {most} x",
            figure / peer <= most,
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("python")
    parser.add_argument("checkout")
    parser.add_argument("--blocks", type=int, default=2, help="Of the vision decoder's 35.")
    main(parser.parse_args())
