"""Every GPU test and benchmark, with no network, on random weights that are made on the spot.

    .venv/bin/python -m tests.benchmarks.gpu [--small]

The small form runs on any machine, and leaves out the GPU tests where there is no GPU. It shows that the
benchmarks work, but its figures say nothing about real models.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from xml.etree import ElementTree

import torch

from tests.support.processes import ROOT


def run_module(name, *arguments):
    """Run `python -m NAME` offline, and return whether it succeeded."""
    started, offline = time.monotonic(), os.environ | {"HF_HUB_OFFLINE": "1"}
    result = subprocess.run([sys.executable, "-m", name, *arguments], cwd=ROOT, env=offline)
    print(f"\n{name} took {time.monotonic() - started:.0f} s.\n", flush=True)
    return result.returncode == 0


def run_gpu_tests(folder):
    """Return whether the folder's GPU tests passed. pytest's status alone would accept a run of skips."""
    with tempfile.TemporaryDirectory() as temporary:
        report = Path(temporary, "report.xml")
        # Each GPU test on published weights has a twin on random ones.
        if not run_module(
            "pytest", "--quiet", "-m", "gpu and not real_weights", "--junit-xml", report, folder
        ):
            return False
        if any(case.find("skipped") is None for case in ElementTree.parse(report).iter("testcase")):
            return True
    print("Every GPU test was skipped.\n", flush=True)
    return False


def main(small):
    failed = []  # The other parts still run after a failure, since GPU time is scarce.
    if torch.cuda.is_available():
        if not run_gpu_tests(ROOT / "tests"):
            failed.append("the GPU tests")
    elif small:
        print("There is no CUDA device, so the GPU tests are left out.\n", flush=True)
    else:
        sys.exit("There is no CUDA device. --small runs without one.")
    benchmarks = {
        "tests.benchmarks.crowd": ["--small"] if small else [],
        "tests.benchmarks.sound": ["--rounds", "1", *(["--small", "--steps", "2"] if small else [])],
    }
    failed += [name for name, flags in benchmarks.items() if not run_module(name, *flags)]
    if failed:
        sys.exit(f"Failed: {', '.join(failed)}.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--small", action="store_true")
    main(parser.parse_args().small)
