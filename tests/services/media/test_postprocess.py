import numpy as np
import pytest

from omnibus.protocol.frames import Audio, End
from omnibus.protocol.requests.speech import SpeechRequest
from omnibus_services.media import postprocess as module
from omnibus_services.media.limiter import CEILING
from omnibus_services.media.postprocess import Postprocessor
from tests.support.sound import pitch

RATE = 22_050
TONE = (0.5 * np.sin(2 * np.pi * 200 * np.arange(4 * RATE) / RATE)).astype(np.float32)


def postprocess(rate, speed, cuts, samples=TONE):
    postprocessor = Postprocessor(RATE, rate, speed)
    return np.concatenate([*map(postprocessor.process, np.split(samples, cuts)), postprocessor.finish()])


@pytest.mark.parametrize("speed", [0.25, 0.7, 1, 1.3, 2.5, 4])
@pytest.mark.parametrize("rate", [8_000, 22_050, 24_000, 44_101])
def test_length_follows_the_speed_and_pitch_stays(rate, speed):
    samples = postprocess(rate, speed, [7000, 30_000])
    assert len(samples) / rate == pytest.approx(4 / speed, rel=0.02, abs=0.03)
    assert pitch(samples, rate) == pytest.approx(200, rel=0.03)


@pytest.mark.parametrize(("rate", "speed"), [(24_000, 1), (8_000, 0.3), (22_050, 1.5), (44_101, 4)])
def test_the_result_does_not_depend_on_the_chunks(rate, speed):
    noisy = TONE + np.random.default_rng(0).normal(0, 0.1, len(TONE)).astype(np.float32)
    expected = postprocess(rate, speed, [], noisy)
    np.testing.assert_array_equal(postprocess(rate, speed, [256, 7168, 9984, 60_160], noisy), expected)


async def served(samples, levelled=False, **fields):
    async def frames():
        for chunk in np.split(samples, [10, 7000, 50_000]):
            yield Audio(samples=chunk, sample_rate=RATE)
        yield End()

    request = SpeechRequest(input="a", dtype="float32", **fields)
    *audio, end = [frame async for frame in module.postprocess(frames(), request, RATE, levelled=levelled)]
    assert end.usage.audio_seconds == pytest.approx(sum(frame.seconds for frame in audio))
    return np.concatenate([frame.samples for frame in audio])


@pytest.mark.parametrize("volume", [0, 0.3, 1, 1.7])
async def test_the_volume_multiplies_each_sample(volume):
    np.testing.assert_array_equal(await served(TONE, True, volume_multiplier=volume), TONE * volume)


async def test_a_default_request_keeps_a_models_own_peaks():
    np.testing.assert_array_equal(await served(2 * TONE), 2 * TONE)


@pytest.mark.parametrize(
    "fields", [{"levelled": True}, {"volume_multiplier": 10}, {"sample_rate": 48_000}, {"speed": 1.3}]
)
async def test_speech_that_is_changed_never_clips(fields):
    square = np.sign(TONE)  # Resampling makes its edges overshoot.
    assert 0.8 < np.abs(await served(square, **fields)).max() <= CEILING
