"""Every GPU test and benchmark, with no network, on random weights that are made on the spot.

    .venv/bin/python -m tests.benchmarks.gpu [--small]

The small form runs on any machine. It shows that all this works, and its figures mean nothing.
"""

import argparse
import os
import subprocess
import sys
import time

import torch

from tests.support.processes import ROOT


def parts(small):
    # Each of the GPU tests on published weights has a twin on random ones.
    yield ["pytest", "--quiet", "-m", "gpu and not real_weights", "tests/services"]
    yield ["tests.benchmarks.crowd", *(["--small"] if small else [])]
    yield ["tests.benchmarks.sound", "--rounds", "1", *(["--small", "--steps", "2"] if small else [])]


def main(small):
    if not (small or torch.cuda.is_available()):
        sys.exit("There is no CUDA device. --small runs without one.")
    failed = []
    for part in parts(small):
        started, offline = time.monotonic(), os.environ | {"HF_HUB_OFFLINE": "1"}
        if subprocess.run([sys.executable, "-m", *part], cwd=ROOT, env=offline).returncode:
            failed.append(part[0])  # and go on, since a GPU's time may be dear
        print(f"\n{part[0]} took {time.monotonic() - started:.0f} s.\n", flush=True)
    if failed:
        sys.exit(f"Failed: {', '.join(failed)}.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--small", action="store_true")
    main(parser.parse_args().small)
