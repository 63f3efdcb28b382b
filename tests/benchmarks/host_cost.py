"""What a burst of speech requests costs the host and the scheduler, with a device that computes nothing.

    .venv/bin/python -m tests.benchmarks.host_cost [--baseline REVISION] [--rounds 3]

The real stage, scheduler, engine and codec run a tiny Qwen3-TTS with a GPU's batch sizes. In place of a
graph's replay, the device thread gets the graph's first output again. So its CPU time is the host's work
alone. With `--baseline`, this file also runs on that revision's code, in turn with today's.
"""

import argparse
import asyncio
import gc
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from itertools import pairwise
from unittest.mock import patch

import uvloop

from omnibus_services.engine.codec import streaming
from omnibus_services.engine.runner import model_runner
from omnibus_services.engine.runner.cuda_graph import CudaGraphRunner
from tests.support.families import BY_NAME
from tests.support.processes import ROOT
from tests.support.texts import PARAGRAPH
from tests.support.tts_stages import load_stage, tiny_checkpoint

REQUESTS, FRAMES, BURSTS = 64, 250, 5


def use_gpu_sizes(patches):
    for module in (streaming, model_runner):
        for name in vars(module).copy():
            if "CPU_" in name:
                patches.enter_context(
                    patch.object(module, name, getattr(module, name.replace("CPU_", "GPU_")))
                )


def record_steps(patches):
    """Skip the passes' computation. Return a list that gets each decode step's rows and its starting time."""
    run, decode = CudaGraphRunner._run_padded, model_runner.DecodeRunner.__call__
    steps, outputs, device_seconds = [], {}, 0

    def replay(runner, size):
        nonlocal device_seconds
        started = time.thread_time()
        if (runner, size) not in outputs:
            outputs[runner, size] = run(runner, size)
        device_seconds += time.thread_time() - started
        return outputs[runner, size]

    def record(runner, rows, *inputs):
        steps.append((len(rows), time.thread_time() - device_seconds))
        return decode(runner, rows, *inputs)

    patches.enter_context(patch.object(CudaGraphRunner, "_run_padded", replay))
    patches.enter_context(patch.object(model_runner.DecodeRunner, "__call__", record))
    return steps


async def speak(stage, text):
    """Drop each chunk as it comes, as a worker does once it has sent it."""
    fields = {"input": text, "voice": "ryan", "max_new_tokens": FRAMES, "normalize": False}
    async for frame in await stage.accept(fields, None):
        assert frame.type == "audio" or frame.usage.output_tokens == FRAMES


async def burst(stage, first_number):
    texts = [f"{first_number + number:04} {PARAGRAPH}"[:65] for number in range(REQUESTS)]
    await asyncio.gather(*(speak(stage, text) for text in texts))


def measure():
    with ExitStack() as patches:
        use_gpu_sizes(patches)
        steps = record_steps(patches)
        checkpoint = tiny_checkpoint(BY_NAME["CustomVoice"], ends=False)
        stage = load_stage(checkpoint, graphs=True, warm_up=True, max_batch=REQUESTS, max_context=512)
        gc.freeze()  # A worker does so too, once it has loaded.
        counts, seconds = [], []
        for number in range(1 + BURSTS):  # The first computes the output of most sizes of pass.
            steps.clear()
            uvloop.run(burst(stage, number * REQUESTS))
            full = [after - before for (rows, before), (_, after) in pairwise(steps) if rows == REQUESTS]
            counts.append(len(steps))
            seconds.append(statistics.mean(full))
    host_ms = round(1000 * statistics.median(seconds[1:]), 3)
    return {"steps_for_burst": max(counts[1:]), "host_ms_64_rows": host_ms}


def measure_in(tree):
    paths = [f"{tree}/{package}" for package in ("", "shared", "gateway", "services", "deploy")]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(paths)}
    output = subprocess.check_output([sys.executable, "-P", __file__], cwd=tree, env=environment)
    return json.loads(output)


def compare(revision, rounds):
    with tempfile.TemporaryDirectory() as baseline:
        archive = subprocess.check_output(["git", "archive", revision], cwd=ROOT)
        subprocess.run(["tar", "-x", "-C", baseline], input=archive, check=True)
        runs = [(measure_in(baseline), measure_in(ROOT)) for _ in range(rounds)]
    for name in runs[0][0]:
        before, after = (statistics.median(run[name] for run in side) for side in zip(*runs, strict=True))
        print(f"{name}: {before:g} at {revision}, {after:g} now, {after / before:.2f} x")


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--baseline", metavar="REVISION")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    if arguments.baseline:
        compare(arguments.baseline, arguments.rounds)
    else:
        print(json.dumps(measure()))
