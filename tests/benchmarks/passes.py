"""Each pass of Qwen3-TTS 1.7B on random weights, with and without the kernels. It is meant for a GPU.

.venv/bin/python -m tests.benchmarks.passes [--small]
"""

import argparse
import tempfile
from pathlib import Path

from omnibus import Client
from omnibus_services.engine.diagnostics import time_passes
from omnibus_services.registry import family_of
from omnibus_services.spec import ModelSpec
from tests.families.qwen3_tts import checkpoint as qwen3_tts
from tests.support.texts import PARAGRAPH


def main(small):
    rows, frames = (4, 6) if small else (64, 50)

    def request(number):  # Here each letter is a token.
        return {"input": f"{number:04} {PARAGRAPH}"[:20], "max_new_tokens": frames, "normalize": False}

    def load(spec):
        return family_of(spec.source).load(spec, Client())

    with tempfile.TemporaryDirectory() as temporary:
        source = str(qwen3_tts.checkpoint(Path(temporary), size="tiny" if small else "1b7", ends=False))
        # In a graph, the reference of attention reads a row's whole context, so that is kept short.
        spec = ModelSpec("Qwen3-TTS", source, options={"max_batch": rows, "max_context": 256})
        for line in time_passes(load, spec, request, (1, rows)):
            print(line)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--small", action="store_true", help="A tiny model, for any device.")
    main(parser.parse_args().small)
