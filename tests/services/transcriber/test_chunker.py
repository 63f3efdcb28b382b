import io

import numpy as np
import pytest
import soundfile

from omnibus import OmnibusError
from omnibus_services.transcriber import chunker as tape


def silence(minutes):
    with soundfile.SoundFile(file := io.BytesIO(), "w", 8000, 1, format="FLAC") as flac:
        for _ in range(minutes):
            flac.write(np.zeros(60 * 8000, np.int16))
    return file.getvalue()


def test_a_small_file_of_hours_is_refused_before_any_of_it_is_decoded(monkeypatch):
    assert not tape.AudioChunker(silence(120)).ended
    monkeypatch.setattr(tape, "mono_pieces", None)
    file = silence(121)
    assert len(file) < 300_000
    with pytest.raises(OmnibusError, match="over two hours") as refused:
        tape.AudioChunker(file)
    assert (refused.value.status, refused.value.param) == (413, "file")


def test_one_whose_packets_understate_it_is_refused_at_the_limit(monkeypatch):
    monkeypatch.setattr(tape, "lasts_over", lambda *_: False)
    monkeypatch.setattr(tape, "MAX_SECONDS", 100)
    recording = tape.AudioChunker(silence(3))
    with pytest.raises(OmnibusError, match="over two hours"):
        while not recording.ended:
            recording.advance(len(recording.window))
