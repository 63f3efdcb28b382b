"""The waveforms that reference implementations gave on the tiny checkpoints, in float32 on a CPU.

    python -m tests.parity.recorded PYTHON KIND...

records those kinds again. PYTHON is that of an environment with their libraries (docs/testing.md).
"""

import json
import subprocess
import sys
import tempfile
from functools import cache
from pathlib import Path

import numpy as np

from tests.support.families import BY_NAME, CASES, FOLDER
from tests.support.speaking import difference

STRIDE = 37  # Every 37th sample is kept. No codec has a stride that shares a factor with this.


def kind_of(case):
    return BY_NAME[CASES[case][0]]


def recordings_file(kind):
    return FOLDER / kind.library.partition(".")[0] / "recorded.npz"


@cache
def recording(case):
    with np.load(recordings_file(kind_of(case))) as recordings:
        return recordings[case]


def distance_from_recording(samples, case):
    return difference(samples[::STRIDE], recording(case))


def run_reference_library(python, family, checkpoint, batches):
    """Return the audio of each request, the seconds that each batch took, and the library's version."""
    with tempfile.TemporaryDirectory() as folder:

        def as_path(file):
            (path := Path(folder, f"{hash(file)}.wav")).write_bytes(file)
            return str(path)

        requests, results = Path(folder, "requests.json"), Path(folder, "results.npz")
        requests.write_text(json.dumps(batches, default=as_path))
        command = [python, "-m", "tests.parity.run_library", family, checkpoint, requests, results]
        if (
            run := subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
        ).returncode:
            sys.exit(run.stderr)
        with np.load(results) as made:
            sounds = [made[f"arr_{n}"] for n in range(sum(map(len, batches)))]
            return sounds, made["seconds"].tolist(), str(made["library"])


def record(python, *names):
    for kind in (BY_NAME[name] for name in names):
        recorded = dict(np.load(file)) if (file := recordings_file(kind)).exists() else {}
        cases = {case: request for case, (_, request) in CASES.items() if kind_of(case) is kind}
        with tempfile.TemporaryDirectory() as folder:
            batches = [[request] for request in cases.values()]
            sounds, _, recorded[kind.library] = run_reference_library(
                python, kind.library, kind.build(Path(folder)), batches
            )
        recorded |= {name: sound[::STRIDE] for name, sound in zip(cases, sounds, strict=True)}
        np.savez_compressed(
            file, **{key: recorded[key] for key in recorded if key in CASES or "library" in key}
        )


if __name__ == "__main__":
    record(*sys.argv[1:])
