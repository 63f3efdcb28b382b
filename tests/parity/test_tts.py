"""Each frame model gives the waveforms that its reference implementation gave on the same tiny checkpoint."""

from contextlib import aclosing

import numpy as np
import pytest

from omnibus import Audio
from tests.parity.recorded import STRIDE, distance_from_recording, kind_of, recording
from tests.support.broken_tensors import reverse_tensor
from tests.support.families import BROKEN, CASES, FRAME_KINDS, NETWORKS
from tests.support.speaking import difference, synthesize
from tests.support.tts_stages import fresh_stage, load_stage, tiny_checkpoint


def test_every_kind_has_a_recording_and_every_network_a_broken_tensor():
    assert set(map(kind_of, CASES)) == set(FRAME_KINDS)
    assert set(map(kind_of, BROKEN)) >= set(NETWORKS)


@pytest.mark.parametrize("case", CASES)
async def test_the_waveform_is_that_of_the_reference_implementation(case):
    speech = await synthesize(fresh_stage(kind_of(case)), CASES[case][1])
    assert recording(case).std() > 0.01
    assert distance_from_recording(speech.samples, case) < 1e-4
    if case.endswith("to its end"):
        assert speech.end.finish_reason == "stop"


@pytest.mark.parametrize(("case", "tensor"), [(case, tensor) for case in BROKEN for tensor in BROKEN[case]])
async def test_a_broken_tensor_changes_the_waveform(monkeypatch, case, tensor):
    reverse_tensor(monkeypatch, tensor)
    frames = await load_stage(tiny_checkpoint(kind_of(case))).accept(CASES[case][1], None)
    assert await departs_from_recording(frames, case)


async def departs_from_recording(frames, case):
    """Read a stream only until it is more than 1e-3 from the recording, or ends at another length."""
    expected, samples = recording(case), np.zeros(0, np.float32)
    async with aclosing(frames):
        async for frame in frames:
            if isinstance(frame, Audio):
                samples = np.concatenate([samples, frame.samples])
                kept = samples[::STRIDE]
                if difference(kept, expected[: len(kept)]) > 1e-3:
                    return True
    return len(samples[::STRIDE]) != len(expected)
