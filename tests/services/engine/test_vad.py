import subprocess
import sys
from itertools import pairwise

import numpy as np
import pytest

from omnibus_services.engine.vad import VAD_FRAME_SAMPLES, VadStream, find_runs, score_batch, speech_mask
from tests.support.recordings import hum, said
from tests.support.texts import EIGHT

pytestmark = pytest.mark.real_weights


def find_speech(samples):
    runs = find_runs(speech_mask(VadStream().feed(samples)))
    return (np.array(runs) * VAD_FRAME_SAMPLES / 16_000).tolist()


def test_streams_share_the_model_and_do_not_depend_on_their_chunks():
    samples = np.concatenate([said(EIGHT[0]), said(EIGHT[1]) / 50])
    cuts = np.sort(np.random.default_rng(1).integers(0, len(samples), 300))
    stream, other, parts = VadStream(), VadStream(), []
    for start, stop in pairwise([0, *cuts, len(samples)]):
        parts.append(stream.feed(samples[start:stop]))
        other.feed(hum(0.05)[:, 0])
    whole = VadStream().feed(samples)
    assert len(whole) == len(samples) // VAD_FRAME_SAMPLES
    np.testing.assert_allclose(np.concatenate(parts), whole, atol=1e-4)


@pytest.mark.parametrize(("gain", "offset"), [(1, 0), (0.002, 0), (3, 0), (0.01, 0.5)])
def test_speech_is_found_at_any_level(gain, offset):
    speech = said(EIGHT[3])
    samples = np.pad(speech, 32_000)
    samples += np.random.default_rng(1).normal(0, 0.003, len(samples)).astype(np.float32)
    spans = find_speech(samples * gain + offset)
    assert (spans[0][0], spans[-1][1]) == pytest.approx((2, 2 + len(speech) / 16_000), abs=0.3)


def test_silence_and_hiss_are_not_speech():
    hiss = np.random.default_rng(1).normal(size=160_000).astype(np.float32)
    for samples in (hiss[:0], 0 * hiss, hiss / 1000, hiss / 5):
        assert find_speech(samples) == []


def test_the_model_runs_without_torch():
    code = "import sys, omnibus_services.engine.vad as vad; vad.load_vad(); sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_a_batch_of_streams_gives_what_each_gives_alone():
    clips = [said(EIGHT[0]), said(EIGHT[1]) / 50, said(EIGHT[2])[:9000]]
    streams = [VadStream() for _ in clips]
    rounds = [
        score_batch(streams, [stream.take_frames(part) for stream, part in zip(streams, parts, strict=True)])
        for parts in zip(*(np.array_split(clip, 3) for clip in clips), strict=True)
    ]
    for clip, parts in zip(clips, zip(*rounds, strict=True), strict=True):
        np.testing.assert_allclose(np.concatenate(parts), VadStream().feed(clip), atol=1e-4)


def test_what_came_before_skipped_noise_does_not_change_the_next_word():
    used, word = VadStream(), np.pad(said("Stop."), 2048)
    used.feed(np.pad(said(EIGHT[0])[: 40 * VAD_FRAME_SAMPLES], (0, VAD_FRAME_SAMPLES)))
    used.skip(100)
    np.testing.assert_allclose(used.feed(word), VadStream().feed(word), atol=1e-4)
