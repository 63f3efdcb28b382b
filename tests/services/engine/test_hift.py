"""The centred HiFT's windows and batches. Its families compare its samples with their makers'."""

from pathlib import Path

import numpy as np
import pytest
import torch

from omnibus_services.engine.layers import hift
from omnibus_services.engine.loading.device import Placement
from omnibus_services.engine.loading.weights import Weights
from omnibus_services.runtime.jobs import Call
from tests.support.checkpoints.hift import hift_tensors
from tests.support.checkpoints.layouts import drawn


def build():
    placement = Placement(torch.device("cpu"), torch.float32, graphs=False)
    return hift.CentredHiFT(Weights(Path("hift.pt"), placement, hift_tensors("tiny")))


def decode_together(vocoder, *segments):
    """Return each segment's chunks, and the size of each batch."""
    jobs = dict(enumerate(map(vocoder, segments)))
    chunks, results, sizes = [[] for _ in segments], {}, []
    while jobs:
        batches = {}
        for n, job in list(jobs.items()):
            try:
                item = job.send(results.pop(n, None))
            except StopIteration:
                del jobs[n]
                continue
            if isinstance(item, Call):
                batches.setdefault((item.operation, item.key), {})[n] = item.argument
            else:
                chunks[n].append(item)
        for (operation, _), batch in batches.items():
            results |= dict(zip(batch, operation.run(list(batch.values())), strict=True))
            sizes.append(len(batch))
    return chunks, sizes


@pytest.mark.parametrize(("frames", "windows"), [(1, 1), (67, 2), (280, 3)])
def test_windows_join_into_one_whole_pass(monkeypatch, frames, windows):
    mels = drawn("mel embedding", (frames, 80))
    [chunks], _ = decode_together(build(), mels)
    monkeypatch.setattr(hift, "_STAGE_CONTEXTS", (frames,) * 3)
    [[whole]], _ = decode_together(build(), mels)

    assert len(chunks) == windows
    assert len(whole) == frames * hift.SAMPLES_PER_MEL
    np.testing.assert_allclose(np.concatenate(chunks), whole, atol=1e-6)


def test_a_segment_in_a_batch_equals_itself_alone():
    vocoder, segments = build(), [drawn(f"mel embedding {n}", (n, 80)) for n in (70, 90)]

    together, sizes = decode_together(vocoder, *segments)

    assert sizes[:2] == [2, 2]  # These are the pitch and the first window.
    for mels, chunks in zip(segments, together, strict=True):
        [alone], _ = decode_together(vocoder, mels)
        np.testing.assert_allclose(np.concatenate(chunks), np.concatenate(alone), atol=1e-6)
