"""Every GPU test and benchmark, with no network, on random weights that are made on the spot.

    .venv/bin/python -m tests.benchmarks.gpu [PART ...] [--small] [--list] [--report FILE] [--timeout SECONDS]

Each part runs in a process of its own, since a fault on a GPU spoils all that its process does afterwards.
Its output is appended to the report as it comes, so several short runs make one report.

The small form runs on any machine, and leaves out the GPU tests where there is no GPU. It shows that the
benchmarks work, but its figures say nothing about real models.
"""

import argparse
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from xml.etree import ElementTree

import psutil

from omnibus_services.engine.loading.nvidia import driver_version
from tests.support.processes import ROOT

_GPU_MARKS = re.compile(r"^\s*(@|pytestmark = ).*\b(each_gpu|each_device|needs_gpu|mark\.gpu)\b", re.M)
_DESCRIBE_MACHINE = """
from omnibus_services.engine.diagnostics import describe_machine
from omnibus_services.spec import ModelSpec
failed = False
for line in describe_machine(ModelSpec("The benchmark", "")):
    print(line)
    failed |= "FAILED" in line
raise SystemExit(failed)
"""
PASSED, LEFT_OUT = "passed", "left out: it needs published weights"


def find_gpu_tests(folder):
    """Find the files by their text, because collecting them all takes a minute and may itself crash."""
    return [path for path in sorted(folder.rglob("test_*.py")) if _GPU_MARKS.search(path.read_text())]


def list_parts(small, with_tests):
    """Return each part by name: a file of tests, or the arguments of a Python process."""
    flags = ["--small"] if small else []
    tests = find_gpu_tests(ROOT / "tests") if with_tests else []
    return {
        "machine": ["-c", _DESCRIBE_MACHINE],
        **{str(path.relative_to(ROOT)): path for path in tests},
        "passes": ["-m", "tests.benchmarks.passes", *flags],
        "crowd": ["-m", "tests.benchmarks.crowd", *flags],
        "sound": ["-m", "tests.benchmarks.sound", "--rounds", "1", *flags, *["--steps", "2"] * small],
    }


def run_python(arguments, report, timeout):
    """Run a process offline, and return its exit status, or None if it hung."""
    environment = os.environ | {"HF_HUB_OFFLINE": "1", "PYTHONUNBUFFERED": "1", "PYTHONFAULTHANDLER": "1"}
    with report.open("a") as output:
        process = psutil.Popen(
            [sys.executable, *arguments], cwd=ROOT, env=environment, stdout=output, stderr=subprocess.STDOUT
        )
    try:
        return process.wait(timeout)
    except psutil.TimeoutExpired:
        return None
    finally:
        with suppress(psutil.NoSuchProcess):
            workers = process.children(recursive=True)  # They would keep the GPU's memory.
            process.send_signal(signal.SIGABRT)  # Python then prints where each thread is.
            for each in [*psutil.wait_procs([process], 5)[1], *workers]:
                with suppress(psutil.NoSuchProcess):
                    each.kill()


def verdict_of(status):
    if status is None:
        return "HUNG"
    return (
        PASSED if status == 0 else f"CRASHED with {signal.Signals(-status).name}" if status < 0 else "FAILED"
    )


def run_tests(path, report, timeout):
    """pytest's status alone would accept a run of skips."""
    with tempfile.TemporaryDirectory() as temporary:
        results = Path(temporary, "results.xml")
        selection = ["-m", "gpu and not real_weights", "--junit-xml", results, path]
        status = run_python(["-m", "pytest", "--verbose", "--tb=short", *selection], report, timeout)
        if status == 5:  # pytest selected no test.
            return LEFT_OUT
        if status == 0 and all(
            case.find("skipped") is not None for case in ElementTree.parse(results).iter("testcase")
        ):
            return "FAILED: every test was skipped"
    return verdict_of(status)


def run_parts(parts, report, timeout):
    """Run every part, whatever becomes of the others, and return whether some passed and none failed."""

    def note(text):
        with report.open("a") as file:
            print(text, file=file)

    verdicts = {}
    for name, part in parts.items():
        note(f"\n## {name}, at {time.strftime('%Y-%m-%d %H:%M:%S')}\n")
        started, start = time.monotonic(), report.stat().st_size
        print(f"## {name}\n", flush=True)
        if isinstance(part, Path):
            verdicts[name] = run_tests(part, report, timeout)
        else:
            verdicts[name] = verdict_of(run_python(part, report, timeout))
        note(f"\n{name}: {verdicts[name]} ({time.monotonic() - started:.0f} s)")
        print(report.read_bytes()[start:].decode(errors="replace"), flush=True)
    summary = "\n".join(["\n## Summary\n", *(f"- {name}: {verdict}" for name, verdict in verdicts.items())])
    note(summary)
    print(f"{summary}\n\nThe report is in {report}.")
    return set(verdicts.values()) - {LEFT_OUT} == {PASSED}


def main(names, small, only_list, report, timeout):
    has_gpu = bool(driver_version())
    parts = list_parts(small, with_tests=has_gpu or not small)
    if only_list:
        return print(*parts, sep="\n")
    if not (has_gpu or small):
        sys.exit("There is no CUDA device. --small runs without one.")
    if not has_gpu:
        print("There is no CUDA device, so the GPU tests are left out.\n", flush=True)
    for name in names:
        if not any(part.startswith(name) for part in parts):
            sys.exit(f"There is no part {name!r}. The parts are: {', '.join(parts)}.")
    chosen = {name: part for name, part in parts.items() if name.startswith(tuple(names) or "")}
    report.parent.mkdir(parents=True, exist_ok=True)
    sys.exit(not run_parts(chosen, report, timeout))


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("parts", nargs="*", help="Run only the parts whose names start with one of these.")
    parser.add_argument("--small", action="store_true", help="Tiny models, for any device.")
    parser.add_argument("--list", action="store_true", help="Print the parts' names.")
    parser.add_argument("--report", type=Path, default=Path("gpu-report.md"))
    parser.add_argument("--timeout", type=float, default=570, help="A part that runs longer has hung.")
    given = parser.parse_args()
    main(given.parts, given.small, given.list, given.report.absolute(), given.timeout)
