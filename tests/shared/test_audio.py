import threading

import numpy as np
import pytest

from omnibus import Audio, End, Progress, encoders
from omnibus.audio import record
from tests.support.sound import decode, pitch


async def frames_of(samples, rate):
    yield Progress(step=1, total=1)
    for piece in np.array_split(samples, 5, axis=-1):
        yield Audio(samples=piece, sample_rate=rate)
    yield End()


@pytest.mark.parametrize("name", ["wav", "mp3", "opus", "aac", "flac"])
async def test_stereo_keeps_its_channels(name):
    tones = 0.5 * np.sin(2 * np.pi * np.outer([200, 300], np.arange(44_100)) / 44_100).astype(np.float32)
    async with record(frames_of(tones, 44_100), name) as recording:
        (left, right), rate = decode(recording.file.read(), name)
    assert [pitch(left, rate), pitch(right, rate)] == pytest.approx([200, 300], rel=0.02)


async def test_codecs_never_run_on_the_event_loop(monkeypatch):
    threads = []
    for method in ("__init__", "encode", "flush"):

        def noting(*arguments, real=getattr(encoders._FFmpegEncoder, method)):  # noqa: B008
            threads.append(threading.current_thread())
            return real(*arguments)

        monkeypatch.setattr(encoders._FFmpegEncoder, method, noting)
    async with record(frames_of(np.zeros(8000, np.float32), 8000), "mp3"):
        assert len(threads) == 7
    assert threading.current_thread() not in threads
