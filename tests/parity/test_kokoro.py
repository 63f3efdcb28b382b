"""Compares the Kokoro stage with onnxruntime, run directly on the published graph."""

import json

import numpy as np
import onnxruntime
import pytest
from scipy.signal import correlate

from omnibus import Audio, Client
from omnibus.playback import AUDIBLE_LEVEL
from omnibus_services.registry import family_of
from omnibus_services.spec import ModelSpec
from tests.support.checkpoints import kokoro

pytestmark = pytest.mark.real_weights

# The phonemes are written out in Kokoro's alphabet, so that the reference uses none of the product's code.
TEXT, PHONEMES = "Go.", "ɡˈO."
FADE = 120  # The speech fades in and out over this many samples.


async def test_the_waveform_equals_onnxruntime_with_the_style_row_of_its_length_and_no_other(tmp_path):
    folder = kokoro.checkpoint(tmp_path)
    spec = ModelSpec("kokoro", str(folder), options={"threads": 1})
    frames = (
        await family_of(spec.source).load(spec, Client()).accept({"input": TEXT, "voice": "af_bella"}, None)
    )
    audio = [frame async for frame in frames if isinstance(frame, Audio)]
    assert {frame.sample_rate for frame in audio} == {24_000}
    speech = np.trim_zeros(np.concatenate([frame.samples for frame in audio]), "b")

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1  # The order of the sums depends on the number of threads.
    session = onnxruntime.InferenceSession(folder / "onnx/model.onnx", options)
    vocabulary = json.loads((folder / "tokenizer.json").read_bytes())["model"]["vocab"]

    def run_reference(row):
        inputs = {
            "input_ids": [[0, *(vocabulary[phoneme] for phoneme in PHONEMES), 0]],
            "style": kokoro.read_styles("af_bella")[row][None],
            "speed": np.ones(1, np.float32),
        }
        return session.run(None, inputs)[0].ravel()

    def compare(reference):
        """Return the speech's largest error at the reference's level, and the samples that it leaves out."""
        start = correlate(reference, speech, "valid").argmax()
        before, same, after = np.split(reference, [start, start + len(speech)])
        gain = speech @ same / (same @ same)
        return np.abs(speech / gain - same)[FADE:-FADE].max(), np.concatenate([before, after])

    expected = run_reference(len(PHONEMES) - 1)
    assert np.abs(expected).max() > 0.1
    error, left_out = compare(expected)
    assert error < 1e-4
    assert np.abs(left_out).max() < AUDIBLE_LEVEL <= np.abs(speech[:240]).max()
    assert compare(run_reference(len(PHONEMES)))[0] > 1e-2
