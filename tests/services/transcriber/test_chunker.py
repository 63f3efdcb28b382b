import io

import numpy as np
import pytest
import soundfile

from omnibus import OmnibusError
from omnibus_services.transcriber import chunker
from tests.support.recordings import said, saved
from tests.support.texts import EIGHT


def silence(minutes):
    with soundfile.SoundFile(file := io.BytesIO(), "w", 8000, 1, format="FLAC") as flac:
        for _ in range(minutes):
            flac.write(np.zeros(60 * 8000, np.int16))
    return file.getvalue()


@pytest.mark.real_weights
def test_a_window_ends_in_its_last_pause():
    clips = [np.pad(said(text), (0, 16_000)) for text in EIGHT * 2]
    pauses = np.cumsum(list(map(len, clips))) / 16_000 - 1
    late = pauses[(pauses > 18) & (pauses < 28.5)]
    assert len(late) > 1
    window = chunker.AudioChunker(saved(np.concatenate(clips))).window
    assert late[-1] - 0.2 < window.time_span(0, len(window))["end"] < late[-1] + 1


def test_a_small_file_of_hours_is_refused_before_any_of_it_is_decoded(monkeypatch):
    assert not chunker.AudioChunker(silence(120)).ended
    monkeypatch.setattr(chunker, "decode_mono_chunks", None)
    file = silence(121)
    assert len(file) < 300_000
    with pytest.raises(OmnibusError, match="over two hours") as refused:
        chunker.AudioChunker(file)
    assert (refused.value.status, refused.value.param) == (413, "file")


def test_a_file_whose_packets_understate_its_length_is_refused_at_the_limit(monkeypatch):
    monkeypatch.setattr(chunker, "measure_seconds", lambda *_: 0)
    monkeypatch.setattr(chunker, "MAX_RECORDING_SECONDS", 100)
    recording = chunker.AudioChunker(silence(3))
    with pytest.raises(OmnibusError, match="over two hours"):
        while not recording.ended:
            recording.advance(len(recording.window))
