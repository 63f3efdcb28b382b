"""Runs requests through a reference implementation, with the Python of that library's own environment.

    python -m tests.parity.run_library LIBRARY CHECKPOINT REQUESTS.json RESULTS.npz

Each item of the JSON is a batch: a list of our requests, with a path for `ref_audio`.
"""

import importlib
import json
import sys
import time
from importlib.metadata import version
from pathlib import Path

import numpy as np
import torch


@torch.no_grad()
def main(family, folder, requests, results):
    speak, library = importlib.import_module(f"tests.families.{family}").speaker(Path(folder))
    sounds, seconds = [], []
    for batch in json.loads(Path(requests).read_text()):
        started = time.perf_counter()
        sounds += speak(batch)
        seconds.append(time.perf_counter() - started)
    library += f", torch {version('torch')}, transformers {version('transformers')}"
    np.savez(results, *sounds, seconds=seconds, library=library)


if __name__ == "__main__":
    main(*sys.argv[1:])
