"""How many real-time streams one gateway carries, from a worker that costs nothing.

.venv/bin/python -m tests.benchmarks.streams [--rounds 3] [--seconds 20]
"""

import argparse
import asyncio
import gc
import tempfile
import time
from pathlib import Path
from statistics import median

import uvloop

from tests.benchmarks.listeners import listen
from tests.benchmarks.report import heading, report
from tests.support.processes import Site

RAMP_SECONDS = 5


async def one_round(site, streams, frame_seconds, seconds):
    """Return the share of streams with no gap, and each process's cores and megabytes while all play."""

    async def listener(number):
        await asyncio.sleep(RAMP_SECONDS * number / streams)
        return await listen(site.front.port, "metronome", f"{frame_seconds} {seconds + RAMP_SECONDS}")

    parts = {"gateway": site.front, "broker": site.broker, "worker": site.source}
    hearing = asyncio.gather(*map(listener, range(streams)))
    await asyncio.sleep(RAMP_SECONDS + 1)
    started, before = time.monotonic(), {name: part.cpu_seconds for name, part in parts.items()}
    await asyncio.sleep(seconds - 2)
    figures = {
        name: (part.cpu_seconds - before[name]) / (time.monotonic() - started) for name, part in parts.items()
    }
    figures |= {f"{name} MB": part.megabytes for name, part in parts.items()}
    heard = await hearing
    assert all(each.seconds > seconds for each in heard)
    return figures | {"share": sum(not each.gaps for each in heard) / streams}


async def main(rounds, seconds):
    heading("Cost of a stream", ["nats-py", "uvicorn"])
    gc.disable()  # Otherwise the listeners' own pauses would count as gaps.
    for streams, frame_seconds in ((500, 0.5), (250, 0.08)):
        with tempfile.TemporaryDirectory() as folder, Site(Path(folder)) as site:
            site.source, site.front = site.stand_in("metronome"), site.gateway()
            idle = {"gateway": site.front.megabytes, "broker": site.broker.megabytes}
            runs = [await one_round(site, streams, frame_seconds, seconds) for _ in range(rounds)]
        typical = {name: median(run[name] for run in runs) for name in runs[0]}
        peak = max(run["gateway MB"] for run in runs)
        costs = "; ".join(
            f"{name}: {typical[name] / streams:.3%} of a core, "
            f"{1000 * (typical[f'{name} MB'] - before) / streams:.0f} kB"
            for name, before in idle.items()
        )
        report(
            f"{streams} streams of {1000 * frame_seconds:.0f} ms frames",
            f"{', '.join(format(run['share'], '.1%') for run in runs)} with no gap",
            f"{costs}; the worker's runtime: {typical['worker'] / streams:.3%}",
            f"{typical['share']:.1%}, {peak:.0f} MB",
            "99%, 150 MB",
            typical["share"] >= 0.99 and peak < 150,
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=20)
    uvloop.run(main(**vars(parser.parse_args())))
