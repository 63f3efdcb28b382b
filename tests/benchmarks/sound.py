"""Measures Stable Audio against diffusers' pipeline, on random weights: python -m tests.benchmarks.sound

On a CPU: the real widths with four transformer layers, in float32. On a GPU: the real size, in float16.
With --small: a narrow model, and every measure.
"""

import argparse
import asyncio
import re
import tempfile
import time
import warnings
from pathlib import Path
from statistics import median

import httpx
import numpy as np
import torch

from omnibus import Client, Progress
from omnibus_services.audio_diffusion.stable_audio import adapter
from omnibus_services.runtime.jobs import run_inline
from omnibus_services.spec import ModelSpec
from tests.benchmarks.report import heading, report
from tests.support.checkpoints import tiny_diffusion
from tests.support.processes import Site
from tests.support.sound import read_wav

ON_GPU = torch.cuda.is_available()
DEVICE, DTYPE = ("cuda", torch.float16) if ON_GPU else ("cpu", torch.float32)
TEXT, AVOID = "The sound of a dog barking", "Low quality"


class Bench:
    def __init__(self, folder, site, http, flags):
        self.folder, self.site, self.http, self.flags = folder, site, http, flags
        self.peer = tiny_diffusion.reference(folder, dtype=DTYPE).to(DEVICE)
        self.url = f"{site.gateway().url}/v1/audio/generate"

    async def ours(self, **fields):
        request = {
            "input": TEXT,
            "negative_prompt": AVOID,
            "seed": 1,
            "num_inference_steps": self.flags.steps,
        }
        started = time.perf_counter()
        response = (await self.http.post(self.url, json=request | fields)).raise_for_status()
        return time.perf_counter() - started, read_wav(response.content)[0].T

    def theirs(self, steps=None):
        started = time.perf_counter()
        (waveform,) = self.peer(
            TEXT,
            negative_prompt=AVOID,
            num_inference_steps=steps or self.flags.steps,
            generator=tiny_diffusion.generator(1),
            output_type="np",
        ).audios
        return time.perf_counter() - started, waveform

    async def full_length(self):
        if ON_GPU:
            self.theirs(steps=2)
            await self.ours(num_inference_steps=2)
        rounds = [(await self.ours(), self.theirs()) for _ in range(self.flags.rounds)]
        ours, theirs = (median(seconds for seconds, _ in side) for side in zip(*rounds, strict=True))
        if not ON_GPU:
            (_, served), (_, expected) = rounds[0]
            error = np.abs(served - expected.clip(-1, 1)).max()
            peak = f"peak {np.abs(expected).max():.2f}"
            report("Largest difference, as 16-bit WAV", f"{error:.1e}", peak, "", "1e-3", error <= 1e-3)
        target = 0.7 if ON_GPU else 1.03
        compare(f"Full length, {self.flags.steps} steps", ours, theirs, "s", target)
        if ON_GPU or self.flags.small:
            started = time.perf_counter()
            await asyncio.gather(*(self.ours(seed=seed) for seed in range(8)))
            ours, theirs = 8 * 60 / (time.perf_counter() - started), 60 / theirs
            ratio = ours / theirs
            report(
                "Eight at once, a minute",
                f"{ours:.1f}",
                f"{theirs:.1f}",
                f"{ratio:.2f} x",
                "1.5 x",
                ratio >= 1.5,
            )

    async def short_during_long(self):
        short = {"input": "A click", "num_inference_steps": 10, "audio_length": 5}
        before, _ = await self.ours(**short)
        async with (
            Client(self.site.nats) as client,
            client.sound("sound", TEXT, num_inference_steps=100) as long,
        ):
            await anext(long)  # A step has just begun, which is the worst time to arrive.
            reading = asyncio.create_task(drain(long))
            beside, _ = await self.ours(**short)
            assert not reading.done(), "the long sound ended first"
            reading.cancel()
        await self.ours(num_inference_steps=1, audio_length=0.1)  # After this, the long one has stopped.
        after, _ = await self.ours(**short)
        compare("10 steps during 100, to the same alone", beside, (before + after) / 2, "s", 2.5)

    async def decoding(self):
        model = adapter.load(ModelSpec("sound", str(self.folder), enforce_eager=True))
        shape = 1, self.peer.transformer.config.in_channels, 1024
        latents = torch.randn(shape, generator=tiny_diffusion.generator(1)).to(DEVICE, DTYPE)
        clip = 5 * tiny_diffusion.RATE

        @torch.no_grad()
        def decode_whole():
            return self.peer.vae.decode(latents).sample[..., :clip].float().cpu()

        if ON_GPU:  # cuDNN sets itself up for each shape.
            decode_whole(), run_inline(model.decode(latents, 0, clip))
        ours, theirs = cost(lambda: run_inline(model.decode(latents, 0, clip))), cost(decode_whole)
        compare("Decoding 5 s: time", ours[0], theirs[0], "s", 0.25)
        compare("Decoding 5 s: peak memory beyond the weights", ours[1], theirs[1], "MB", 0.25)


async def drain(frames):
    async for frame in frames:
        if not isinstance(frame, Progress):
            return


def cost(work):
    """Return the work's seconds, and the megabytes that it adds at its peak."""

    def resident(kind):
        return int(re.search(rf"{kind}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024

    if ON_GPU:
        torch.cuda.reset_peak_memory_stats()
    else:
        Path("/proc/self/clear_refs").write_text("5")  # This resets the peak.
    before, started = torch.cuda.memory_allocated() if ON_GPU else resident("VmRSS"), time.perf_counter()
    work()
    seconds, peak = (
        time.perf_counter() - started,
        torch.cuda.max_memory_allocated() if ON_GPU else resident("VmHWM"),
    )
    return seconds, (peak - before) / 1e6


def compare(measure, ours, theirs, unit, most):
    figures = (f"{value:,.{2 if value < 10 else 1}f} {unit}" for value in (ours, theirs))
    report(measure, *figures, f"{ours / theirs:.3f} x", f"at most {most} x", ours / theirs <= most)


async def main(flags):
    with tempfile.TemporaryDirectory() as temporary, Site(Path(temporary)) as site:
        if flags.small:
            pipeline = tiny_diffusion.stable_audio()
        else:
            pipeline = tiny_diffusion.stable_audio_at_real_width(layers=24 if ON_GPU else 4)
        folder = tiny_diffusion.saved(pipeline.to(DTYPE), Path(temporary, "checkpoint"))
        del pipeline
        site.worker(folder, "--served-model-name", "sound")
        async with httpx.AsyncClient(timeout=None) as http:
            bench = Bench(folder, site, http, flags)
            if ON_GPU:
                print(torch.cuda.get_device_name(), end=" with ")
            heading("diffusers", ("torch", "diffusers"))
            for name in flags.only:
                await getattr(bench, name)()


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    parser = argparse.ArgumentParser()
    measures = ["decoding", "full_length", "short_during_long"]
    parser.add_argument("--only", nargs="+", choices=measures, default=measures)
    parser.add_argument("--steps", type=int, default=100 if ON_GPU else 10)
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--small", action="store_true")
    asyncio.run(main(parser.parse_args()))
