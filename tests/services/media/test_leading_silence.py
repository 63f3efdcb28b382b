"""The silence before a request's speech is moved to its end."""

import numpy as np
import pytest

from omnibus import Audio, End
from omnibus.playback import AUDIBLE_LEVEL
from omnibus_services.media.leading_silence import trim_leading_silence
from omnibus_services.runtime.jobs import Call, Listener, run_inline
from omnibus_services.runtime.scheduler import Scheduler

RATE, LEAD_IN, LIMIT = 1000, 5, 2000


def speech(silent, audible):
    """Return noise just under the level, and then samples at the level, which are negative."""
    hiss = np.random.default_rng(0).uniform(-0.99, 0.99, silent)
    return (AUDIBLE_LEVEL * np.concatenate([hiss, -1.001 - np.arange(audible)])).astype(np.float32)


def trim(chunks, min_seconds=0):
    frames = [*(Audio(samples=chunk, sample_rate=RATE) for chunk in chunks), End()]
    *audio, end = run_inline(trim_leading_silence((frame for frame in frames), min_seconds=min_seconds))
    assert isinstance(end, End)
    return [frame.samples for frame in audio]


@pytest.mark.parametrize(
    ("silent", "audible", "trimmed"),
    [
        (0, 300, 0),
        (LEAD_IN, 300, 0),
        (400, 1, 400 - LEAD_IN),
        (LIMIT - 1, 300, LIMIT - 1 - LEAD_IN),
        (LIMIT, 300, 0),
        (400, 0, 0),
        (2 * LIMIT, 0, 0),
    ],
)
@pytest.mark.parametrize("min_seconds", [0, 0.2])
def test_the_result_is_the_same_in_any_chunks(silent, audible, trimmed, min_seconds):
    samples, random = speech(silent, audible), np.random.default_rng(1)
    expected = np.pad(samples[trimmed:], (0, trimmed))
    cuts = [[], range(len(samples)), *(np.sort(random.integers(0, len(samples), 5)) for _ in range(30))]
    for each in cuts:
        np.testing.assert_array_equal(np.concatenate(trim(np.split(samples, each), min_seconds)), expected)


def test_the_first_chunk_keeps_its_minimum_length():
    chunks = trim(np.split(speech(250, 350), 6), min_seconds=0.2)
    assert list(map(len, chunks)) == [250 + LEAD_IN, 100, 250 - LEAD_IN]


def test_a_quiet_voice_is_held_back_only_until_the_limit():
    assert list(map(len, trim(np.split(speech(2 * LIMIT, 0), 8)))) == [LIMIT, *[LIMIT // 4] * 4]


async def test_the_listeners_clock_starts_at_the_first_audible_chunk():
    listener, started = Listener(), []

    def job():
        for chunk in np.split(speech(250, 150), 4):
            yield Audio(samples=chunk, sample_rate=RATE)
            started.append((yield Call(lambda _: listener.underrun_at is not None, None)))
        yield End()

    *audio, _ = [frame async for frame in Scheduler().run(trim_leading_silence(job()), listener)]
    assert started == [False, False, True, True]
    assert [len(frame.samples) for frame in audio] == [50 + LEAD_IN, 100, 250 - LEAD_IN]


async def test_a_failed_call_and_the_end_reach_the_wrapped_job():
    seen = []

    def job():
        try:
            yield Call(lambda divisor: 1 / divisor, 0)
        except ZeroDivisionError:
            seen.append((yield Call(str, "failure")))
            yield End()
        finally:
            seen.append("close")

    inner = job()  # This reference keeps the garbage collector from closing it.
    assert [frame.type async for frame in Scheduler().run(trim_leading_silence(inner))] == ["end"]
    assert seen == ["failure", "close"]
