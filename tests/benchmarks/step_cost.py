"""What Qwen3-TTS 1.7B would launch and move on a GPU, counted on the meta device. It needs no GPU.

.venv/bin/python -m tests.benchmarks.step_cost [--json]
"""

import argparse
import json
import tempfile
from pathlib import Path

import pytest
import torch

from omnibus_services.engine.kernels.selection import KERNELS
from tests.benchmarks import host_cost
from tests.families.qwen3_tts import checkpoint as qwen3_tts
from tests.support.checkpoints.layouts import hollow_out_checkpoints
from tests.support.costs import count_cost
from tests.support.engines import blank_sequences, forget_prefixes
from tests.support.tts_internals import runners_of
from tests.support.tts_stages import load_on_meta

KEYS, LONG_KEYS, ROWS = 300, 2000, 64
CODEC_ROWS = CODEC_FRAMES = 16


def load():
    # The block also keeps the launches of the load away from Triton.
    with pytest.MonkeyPatch.context() as patch, tempfile.TemporaryDirectory() as folder, count_cost([1]):
        hollow_out_checkpoints(patch)
        checkpoint = qwen3_tts.checkpoint(Path(folder), task="CustomVoice", size="1b7")
        kernels = frozenset(kernel.name for kernel in KERNELS)
        return load_on_meta(checkpoint, graphs=True, kernels=kernels, max_batch=ROWS, cache_megabytes=1e4)


def step_cost(adapter, keys):
    """Count a decode step in which each row attends to so many keys."""
    forget_prefixes(adapter.engine)
    sequences = blank_sequences(adapter.engine, [count - 1 for count in keys])
    with count_cost(keys) as cost:
        runners_of(adapter)[1](sequences)
    return cost


def codec_cost(adapter):
    slots = torch.arange(CODEC_ROWS, device="meta")
    frames = torch.zeros(CODEC_ROWS, CODEC_FRAMES, adapter.codec.frame_width, device="meta")
    with torch.inference_mode(), count_cost() as cost:
        adapter.codec.decode(slots, slots, frames)
    return cost


def measure():
    adapter = load()
    one, many, one_long = (
        step_cost(adapter, keys) for keys in ([KEYS], [KEYS] * ROWS, [KEYS] * (ROWS - 1) + [LONG_KEYS])
    )
    return {
        "launches_1_row": one.launches.total(),
        "gigabytes_64_rows": round(many.bytes.total() / 1e9, 3),
        "gigabytes_64_rows_one_long": round(one_long.bytes.total() / 1e9, 3),
        "codec_megabytes_per_frame": round(
            codec_cost(adapter).bytes.total() / CODEC_ROWS / CODEC_FRAMES / 1e6, 1
        ),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    as_json, figures = parser.parse_args().json, measure()
    figures["steps_for_burst"] = host_cost.measure()["steps_for_burst"]
    print(
        json.dumps(figures) if as_json else "\n".join(f"{name}: {value}" for name, value in figures.items())
    )


if __name__ == "__main__":
    main()
