"""A recording is decoded to what a player would play, at the times at which it would play it."""

import io
import random
import tracemalloc
from fractions import Fraction
from itertools import islice

import av
import numpy as np
import pytest

from omnibus import Audio, OmnibusError
from omnibus.encoders import open_encoder
from omnibus.formats import FORMATS
from omnibus.g711 import add_g711_header
from omnibus_services.media.audio_io import decode_mono, decode_mono_chunks, measure_seconds
from tests.support.recordings import hum, muxed, saved
from tests.support.videos import video

RATE = 16_000
TONE = hum(1, 48_000)[:, 0]
VIDEOS = [
    ("mp4", "aac"),
    ("matroska", "pcm_s16le"),
    ("matroska", "flac"),
    ("matroska", "libopus"),
    ("matroska", "libmp3lame"),
    ("mpegts", "aac"),
    ("mpeg", "mp2"),
]


def decoded(file):
    return np.concatenate(list(decode_mono_chunks(file, "file", RATE)))


def sound_edges(samples):
    """Return the times at which the sound starts and stops, in turn."""
    peaks = abs(samples[: len(samples) // 160 * 160]).reshape(-1, 160).max(1)
    return list(np.flatnonzero(np.diff(peaks > 0.1, prepend=False, append=False)) / 100)


@pytest.mark.parametrize(("container", "codec"), VIDEOS)
@pytest.mark.parametrize("start", [0, 5, 20])
def test_a_late_start_and_a_hole_keep_their_length(container, codec, start):
    file = video(container, codec, {start: TONE, start + 12: TONE})
    assert sound_edges(decoded(file)) == pytest.approx([start, start + 1, start + 12, start + 13], abs=0.09)
    assert measure_seconds(file, "file", 99) == pytest.approx(start + 13, abs=0.15)
    assert len(decode_mono(file, "file", RATE, 99)) / RATE == pytest.approx(2, abs=0.15)


@pytest.mark.parametrize(
    ("container", "codec"),
    [
        *VIDEOS,
        ("asf", "wmav2"),
        ("mp3", "libmp3lame"),
        ("adts", "aac"),
        ("ogg", "libopus"),
        ("avi", "libmp3lame"),
    ],
)
def test_an_encoders_delay_adds_no_silence(container, codec):
    file = video(container, codec, {0: np.tile(TONE, 5)}, pictures=False)
    assert np.array_equal(decoded(file), decode_mono(file, "file", RATE, 99))


@pytest.mark.parametrize("clock", [1.4, 50_000, 2**33 / 90_000 - 3])  # The last one wraps around.
def test_a_broadcast_starts_at_zero_whatever_its_clock_reads(clock):
    file = video("mpegts", "mp2", {2: TONE, 6: TONE}, clock=clock)
    assert sound_edges(decoded(file)) == pytest.approx([2, 3, 6, 7], abs=0.05)


@pytest.mark.parametrize("clocks", [(100, 100), (100, 50_000), (100, 70)])
def test_joined_broadcasts_follow_one_another(clocks):
    file = b"".join(video("mpegts", "mp2", {0: TONE, 3: TONE}, clock=clock) for clock in clocks)
    assert sound_edges(decoded(file))[-2:] == pytest.approx([7, 8], abs=0.1)
    assert measure_seconds(file, "file", 99) == pytest.approx(8, abs=0.1)


@pytest.mark.parametrize(("container", "codec"), [("mp3", "libmp3lame"), ("adts", "aac"), ("ogg", "libopus")])
def test_joined_files_of_two_rates_get_no_holes(container, codec):
    file = b"".join(muxed(container, codec, rate=rate) for rate in (16_000, 48_000, 16_000))
    assert np.array_equal(decoded(file).clip(-1, 1), decode_mono(file, "file", RATE, 99))


def test_jitter_and_a_stray_timestamp_shift_nothing():
    generator, file = random.Random(0), io.BytesIO()
    with av.open(file, "w", "matroska") as container:
        stream = container.add_stream("pcm_s16le", RATE, layout="mono")
        for n in range(200):
            packet = av.Packet(bytes([0, 64]) * 320)
            packet.stream, packet.time_base, packet.dts = stream, Fraction(1, 1000), 20 * n
            packet.pts = 20 * n + {0: 0, 100: 3000}.get(n, generator.randrange(150))
            container.mux(packet)
    assert np.array_equal(decoded(file.getvalue()), np.full(4 * RATE, 0.5))


def test_a_hole_of_a_year_is_measured_and_takes_no_memory():
    file = video("matroska", "flac", {0: TONE, 3e7: TONE}, pictures=False)
    assert measure_seconds(file, "file", 7200) > 7200
    tracemalloc.start()
    seconds = sum(map(len, islice(decode_mono_chunks(file, "file", RATE), 1000))) / RATE
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert seconds > 900
    assert peak < 2**20


def test_an_unknown_codec_is_refused():
    file = saved(hum())
    with pytest.raises(OmnibusError, match="codec is unknown"):
        decoded(file[:20] + b"\x85" + file[21:])


SIGNAL = np.random.default_rng(0).uniform(-0.9, 0.9, 2 * RATE).astype(np.float32)


@pytest.mark.parametrize(
    ("gains", "level"),
    [
        ([1, 1], 1),
        ([1, -1], 1),
        ([-0.6, 1], 0.8),
        ([0, 1], 1),
        ([0, 0, 1, 0, 0, 0], 1),
        ([0, 0, 0, 1, 0, 0], 1),
        ([1, -1, 0, 0, 1, -1], 1),
        ([1, -1] * 4, 1),
        ([1, -1] * 8, 1),
    ],
)
def test_a_sound_in_any_channels_keeps_its_level(gains, level):
    file = saved(np.outer(SIGNAL, gains), subtype="FLOAT")
    for mixed in (decoded(file), decode_mono(file, "file", RATE, 9)):
        assert np.allclose(mixed, level * SIGNAL, atol=1e-5)


def test_a_channel_that_is_inverted_for_a_while_is_followed():
    polarity = np.repeat([1, -1, -1, 1], RATE // 2)
    mixed = decoded(saved(np.stack([SIGNAL, SIGNAL * polarity], 1), subtype="FLOAT"))
    assert np.isclose(mixed, SIGNAL, atol=1e-5).mean() > 0.98


def test_two_speakers_in_two_channels_are_both_kept():
    channels = np.stack([SIGNAL, SIGNAL[::-1] / 4], 1)
    assert np.allclose(decoded(saved(channels, subtype="FLOAT")), channels.mean(1), atol=1e-5)


def test_an_offset_or_a_broken_sample_does_not_hide_an_inverted_channel():
    channels = np.stack([0.5 + SIGNAL / 10, 0.5 - SIGNAL / 10], 1)
    channels[0] = np.nan, np.inf
    assert np.allclose(abs(decoded(saved(channels, subtype="FLOAT"))[1:]), abs(SIGNAL[1:]) / 10, atol=1e-5)


@pytest.mark.parametrize(
    ("subtype", "rate", "filename", "content_type"),
    [
        ("ULAW", 8000, "call.ULAW", "application/octet-stream"),
        ("ULAW", 8000, "", "audio/PCMU"),
        ("ULAW", 16_000, "a.wav", "audio/PCMU; rate=16000"),
        ("ALAW", 8000, "call.al", ""),
        ("ALAW", 8000, "blob", "audio/PCMA"),
    ],
)
def test_bare_g711_is_known_by_its_type_or_name(subtype, rate, filename, content_type):
    file = add_g711_header(saved(hum(rate=rate), rate, "RAW", subtype), filename, content_type)
    assert np.allclose(decoded(file)[99:-99], hum()[99:-99, 0], atol=0.02)


@pytest.mark.parametrize("name", ["mulaw", "alaw"])
def test_our_own_g711_is_read_back(name):
    audio, g711 = Audio(samples=hum()[:, 0], sample_rate=RATE), FORMATS[name]
    encoder = open_encoder(g711, audio)
    file = encoder.encode(audio) + encoder.flush()
    for label in ((f"speech.{name}", ""), ("", g711.media_type)):
        assert np.allclose(decoded(add_g711_header(file, *label))[99:-99], audio.samples[99:-99], atol=0.02)


@pytest.mark.parametrize("kind", ["AU", "WAV", "FLAC", "OGG", "AIFF"])
def test_a_header_counts_for_more_than_a_label(kind):
    file = saved(hum(), kind=kind)
    assert add_g711_header(file, "call.ulaw", "audio/basic") == file


def test_an_impossible_rate_is_refused():
    with pytest.raises(OmnibusError, match="`rate` of 1000"):
        add_g711_header(b"abc", "", "audio/PCMU;rate=0")
