import base64
import gc
import threading

import numpy as np
import pytest
from av.container import OutputContainer
from av.filter import Graph

from omnibus import Audio, End, Progress, encoders
from omnibus.audio import Base64Aligner, record
from omnibus.formats import FORMATS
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


@pytest.fixture
def no_collector():
    gc.collect()
    gc.disable()
    yield
    gc.enable()


@pytest.mark.parametrize("finished", [True, False], ids=["finished", "abandoned"])
@pytest.mark.parametrize("name", [name for name in FORMATS if FORMATS[name].codec])
def test_an_encoder_is_freed_without_the_collector(no_collector, name, finished):
    """The collector counts objects, and does not see that each of these holds a megabyte."""

    def alive():
        return {type(thing) for thing in gc.get_objects(generation=0)} & {OutputContainer, Graph}

    audio = Audio(samples=np.zeros(22_050, np.float32), sample_rate=22_050)
    encoder = encoders.open_encoder(FORMATS[name], audio)
    encoder.encode(audio)
    assert alive() == {OutputContainer, Graph}
    if finished:
        encoder.flush()
    del encoder
    assert not alive()


@pytest.mark.parametrize("channels", [1, 2])
def test_aligned_pieces_hold_whole_samples_and_join_up_in_base64(channels):
    chunks = [bytes(range(size)) for size in (2, 0, 14, 12, 100)]
    aligner = Base64Aligner(channels)
    pieces = [aligner.feed(chunk) for chunk in chunks]
    assert {len(piece) % (2 * channels) for piece in pieces} == {0}
    assert len(aligner.remainder) < 6 * channels
    joined = b"".join(map(base64.b64encode, [*pieces, aligner.remainder]))
    assert joined == base64.b64encode(b"".join(chunks))
