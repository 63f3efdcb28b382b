"""What the default stack takes with its models unloaded, how soon Piper wakes, and what reloads cost.

.venv/bin/python -m tests.benchmarks.on_demand
"""

import argparse
import signal
import tempfile
import time
from collections import Counter
from pathlib import Path
from statistics import median

from omnibus_deploy.stack.config import SHIPPED_STACKS_DIR
from tests.benchmarks.report import heading, ms, report
from tests.support.processes import OMNIBUS, Site, sync_http
from tests.support.texts import PARAGRAPH
from tests.support.traffic import steady_traffic

SHORT = {"input": "Hello from Omnibus.", "response_format": "pcm", "stream_format": "audio"}


def post(stack, path, **body):
    sync_http.post(f"{stack.url}/v1/{path}", json=body).raise_for_status()


def wake(stack):
    """Return the seconds from a request for an unloaded Piper to its first audio."""
    started = time.perf_counter()
    with sync_http.stream("POST", f"{stack.url}/v1/audio/speech", json=SHORT) as response:
        next(response.raise_for_status().iter_bytes())
        seconds = time.perf_counter() - started
    post(stack, "stack/unload", model="piper")
    return seconds


def plain_start(site):
    """Return the seconds that a lone Piper worker takes until it serves, with no request at all."""
    started = time.perf_counter()
    worker = site.spawn([*OMNIBUS, "worker", "piper", "--stack", "default", "--nats", site.nats], "Serving")
    worker.ready()
    seconds = time.perf_counter() - started
    worker.signal(signal.SIGTERM)
    worker.popen.wait()
    return seconds


def change_under_traffic(stack, file, times):
    """Each reload restarts Piper, with another limit. An unload follows each."""
    text = file.read_text()
    bodies = SHORT, SHORT | {"model": "piper"}, {"input": "Hello."}, SHORT | {"input": PARAGRAPH}
    with steady_traffic(stack.url, *bodies, pause=0.2) as outcomes:
        for number in range(times):
            file.write_text(text.replace("[models.piper]", f"[models.piper]\nmax_jobs = {8 + number}"))
            post(stack, "stack/reload")
            post(stack, "stack/unload", model="piper")
            post(stack, "stack/load", model="piper")
    return Counter(outcomes)


def main(flags):
    with tempfile.TemporaryDirectory() as temporary, Site(Path(temporary)) as site:
        file = Path(temporary, "stack.toml")
        file.write_text((SHIPPED_STACKS_DIR / "default.toml").read_text())
        stack = site.serve(file)
        heading("Plain start")
        post(stack, "audio/speech", **SHORT)
        post(stack, "omni/sleep")
        processes = [stack.system, *stack.system.children(recursive=True)]
        size = sum(process.memory_info().rss for process in processes) / 1e6
        report("Every model unloaded: all processes", f"{size:.0f} MB", "", "", "under 600 MB", size < 600)
        woken, plain = map(
            median, zip(*((wake(stack), plain_start(site)) for _ in range(flags.rounds)), strict=True)
        )
        ratio = woken / plain
        report(
            "First audio that wakes Piper",
            ms(woken),
            ms(plain),
            f"{ratio:.2f} x",
            "at most 1.2 x",
            ratio <= 1.2,
        )
        outcomes = change_under_traffic(stack, file, flags.changes)
        failed = outcomes.total() - outcomes["ok"]
        measure = f"Failed by {flags.changes} reloads and as many unloads"
        report(measure, f"{failed} of {outcomes.total():,}", "", "", "0", failed == 0)
        for outcome in outcomes.keys() - {"ok"}:
            print(outcomes[outcome], outcome)
        stack.signal(signal.SIGTERM)
        stack.popen.wait()


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--changes", type=int, default=20)
    main(parser.parse_args())
