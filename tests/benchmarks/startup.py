"""The default stack's time to ready and its idle size, with its models on disk.

    .venv/bin/python -m tests.benchmarks.startup [--baseline CHECKOUT]

CHECKOUT is a folder with another revision, which is started in turns with this one.
"""

import argparse
import os
import signal
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path
from statistics import median

from tests.benchmarks.report import heading, report
from tests.support.processes import ROOT, Site

PACKAGE_FOLDERS = ("shared", "gateway", "services", "deploy")


@contextmanager
def serving(site, checkout):
    """Yield the seconds that the checkout's stack took to be ready, and its processes."""
    started = time.perf_counter()
    stack = site.serve(PYTHONPATH=os.pathsep.join(str(checkout / name) for name in PACKAGE_FOLDERS))
    yield time.perf_counter() - started, [stack.system, *stack.system.children(recursive=True)]
    stack.signal(signal.SIGTERM)
    stack.popen.wait()


def gigabytes(processes):
    return sum(process.memory_info().rss for process in processes) / 1e9


def start(site, checkout):
    with serving(site, checkout) as (seconds, processes):
        return seconds, gigabytes(processes)


def idle(site, seconds=20):
    """Return the size and the share of a core, once the workers have moved their weights to huge pages."""
    with serving(site, ROOT) as (_, processes):
        time.sleep(10)
        before = sum(sum(process.cpu_times()[:2]) for process in processes)
        time.sleep(seconds)
        share = (sum(sum(process.cpu_times()[:2]) for process in processes) - before) / seconds
        return gigabytes(processes), share


def main(flags):
    checkouts = [ROOT, *([flags.baseline.absolute()] if flags.baseline else [])]
    with tempfile.TemporaryDirectory() as temporary, Site(Path(temporary)) as site:
        # The first round downloads the models, and fills the caches on disk.
        rounds = [[start(site, checkout) for checkout in checkouts] for _ in range(flags.rounds + 1)]
        (seconds, _), *baseline = (
            list(map(median, zip(*starts, strict=True))) for starts in zip(*rounds[1:], strict=True)
        )
        their_seconds = their_size = result = ""
        met = None
        if baseline:
            their_seconds, their_size = f"{baseline[0][0]:.1f} s", f"{baseline[0][1]:.2f} GB"
            ratio = seconds / baseline[0][0]
            result, met = f"{ratio:.2f} x", ratio <= 0.6
        heading("Baseline", ("torch", "onnxruntime", "transformers"))
        report("Time to ready", f"{seconds:.1f} s", their_seconds, result, "at most 0.6 x", met)
        size, share = idle(site)
        report("Idle: memory of all processes", f"{size:.2f} GB", their_size, "", "at most 2 GB", size <= 2)
        report("Idle: share of a core", f"{share:.1%}", "", "", "under 3%", share < 0.03)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--baseline", type=Path, metavar="CHECKOUT")
    main(parser.parse_args())
