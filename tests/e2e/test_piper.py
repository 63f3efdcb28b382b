"""Piper's default voice, served by a worker behind a gateway."""

import asyncio
import subprocess
import sys

import numpy as np
import pytest

from omnibus import Audio, Text
from omnibus.errors import OmnibusError
from omnibus_services.media.loudness import TARGET_LUFS, integrated_loudness
from tests.support.piper_library import load_library_voice
from tests.support.processes import sync_http
from tests.support.recordings import saved
from tests.support.sound import pitch, read_wav, samples_of, transcribe, word_error_rate
from tests.support.texts import EIGHT, SENTENCE, SHORT
from tests.support.word_times import heard_by_wav2vec2, share_in_time, start_offsets, timed_speech

pytestmark = pytest.mark.real_weights

RATE = 22_050


def request_for(text, **fields):
    return {"input": text, "seed": 3, **fields}


async def speak(http, site, text, **fields):
    return (await http.post(site.front.speech, json=request_for(text, **fields))).raise_for_status().content


@pytest.fixture(scope="module")
def alone(shared_site):
    """Return a WAV file of each of the eight texts, spoken one at a time."""
    return [
        sync_http.post(shared_site.front.speech, json=request_for(text)).raise_for_status().content
        for text in EIGHT
    ]


def join_samples(wavs):
    return np.concatenate([read_wav(wav)[0] for wav in wavs])


async def test_chunks_grow_from_a_short_first_one(client):
    async with client.speak("piper", SENTENCE) as frames:
        lengths = [frame.seconds async for frame in frames if isinstance(frame, Audio)]
    assert lengths[0] < 0.35
    assert max(lengths) > 3 * lengths[0]


async def test_a_seed_fixes_the_audio_and_none_varies_it(client):
    heard = [await samples_of(client.speak("piper", "Hello.", seed=seed)) for seed in (-7, -7, 0, None, None)]
    assert np.array_equal(heard[0], heard[1])
    assert len({samples.tobytes() for samples in heard}) == 4


async def test_eight_texts_at_once_give_the_same_bytes_as_alone(shared_site, http, alone):
    assert await asyncio.gather(*(speak(http, shared_site, text) for text in EIGHT)) == alone


def test_the_speech_is_intelligible(alone):
    # Whisper costs the same for anything that fits its 30 s window.
    heard = " ".join(transcribe(saved(join_samples(half), RATE)) for half in (alone[:4], alone[4:]))
    assert word_error_rate(" ".join(EIGHT), heard) <= 0.15
    assert word_error_rate(" ".join(reversed(EIGHT)), heard) > 0.5


def test_the_speech_has_the_length_and_pitch_of_piper_tts(alone):
    chunks = load_library_voice("piper").synthesize(" ".join(EIGHT))
    ours, expected = join_samples(alone), np.concatenate([chunk.audio_float_array for chunk in chunks])
    assert {read_wav(wav)[1] for wav in alone} == {RATE}
    assert len(ours) == pytest.approx(len(expected), rel=0.05)
    assert pitch(ours, RATE) == pytest.approx(pitch(expected, RATE), rel=0.05)


def test_the_speech_has_the_target_loudness_and_does_not_clip(alone):
    samples = join_samples(alone)
    assert integrated_loudness(samples, RATE) == pytest.approx(TARGET_LUFS, abs=1)
    assert np.abs(samples).max() < 0.9


async def test_word_times_follow_the_first_chunk_and_change_no_audio(client):
    async with client.speak("piper", SENTENCE, seed=1, word_timestamps=True) as stream:
        frames = [frame async for frame in stream]
    assert [isinstance(frame, Text) for frame in frames[:3]] == [False, True, False]
    assert [word["word"] for word in frames[1].words] == SENTENCE.split()
    samples = np.concatenate([frame.samples for frame in frames if isinstance(frame, Audio)])
    assert np.array_equal(samples, await samples_of(client.speak("piper", SENTENCE, seed=1)))


@pytest.mark.parametrize("speed", [1, 1.5])
async def test_a_sentences_first_word_starts_where_the_silence_ends(client, speed):
    """The long sentence is spoken in pieces, and an error in any of them would move the later words."""
    text = f"Okay. {SENTENCE[:-1]}, and {SENTENCE.lower()[:-1]}. All of it. Under a tree. Over and out."
    samples, rate, words = await timed_speech(client, "piper", text, seed=1, speed=speed)
    assert [word["word"] for word in words] == text.split()
    times = [word[edge] for word in words for edge in ("start", "end")]
    assert times == sorted(times)
    assert times[-1] <= len(samples) / rate
    for start in (word["start"] for word in words if word["word"] in ("All", "Under", "Over")):
        before, after = (samples[round((start + lag) * rate) :][: rate // 50].std() for lag in (-0.07, 0.05))
        assert after > 10 * before


@pytest.mark.slow
async def test_words_start_where_a_recogniser_hears_them(client):
    text = f"{SENTENCE} It costs $30, out of a budget of 1,250 for the whole of the year."
    samples, rate, words = await timed_speech(client, "piper", text, seed=1)
    offsets = start_offsets(words, await asyncio.to_thread(heard_by_wav2vec2, samples, rate))
    assert len(offsets) > 30
    assert share_in_time(offsets.values()) >= 0.95


async def test_a_pronunciation_is_spoken_and_its_word_is_timed_as_written(client):
    marked = 'I paid $30 for "[apples](/bɐˈnɑː.nəz/)" and a [car](/ɡˈOt/).'
    samples, _, words = await timed_speech(client, "piper", marked, seed=1)
    assert [word["word"] for word in words] == ["I", "paid", "$30", "for", '"apples"', "and", "a", "car."]
    respelt = await samples_of(client.speak("piper", 'I paid $30 for "bananas" and a goat.', seed=1))
    assert np.array_equal(samples, respelt)


async def test_a_symbol_that_the_voice_lacks_is_refused_in_whole_and_in_streamed_text(client):
    async def more():
        yield "A [cat](/kæ☃t/) sat."

    for stream in (client.speak("piper", "A [cat](/kæ☃t/) sat."), client.speak("piper", "Hi. ", more=more())):
        with pytest.raises(OmnibusError, match="snowman") as refusal:
            await samples_of(stream)
        assert refusal.value.param == "input"


each_conversion = pytest.mark.parametrize(("speed", "rate"), [(1.5, 16_000), (0.75, 48_000)])


@pytest.fixture(scope="module")
def plain(shared_site):
    return read_wav(sync_http.post(shared_site.front.speech, json=request_for(SENTENCE)).content)[0]


@each_conversion
async def test_speed_and_sample_rate_keep_the_words_and_the_pitch(shared_site, http, plain, speed, rate):
    """A shorter sentence has too few voiced stretches for a steady median pitch."""
    wav = await speak(http, shared_site, SENTENCE, speed=speed, sample_rate=rate)
    samples, actual_rate = read_wav(wav)
    assert actual_rate == rate
    assert len(samples) / rate == pytest.approx(len(plain) / RATE / speed, rel=0.01)
    assert pitch(samples, rate) == pytest.approx(pitch(plain, RATE), rel=0.05)
    assert word_error_rate(SENTENCE, transcribe(wav)) <= 0.15


@each_conversion
async def test_concurrent_conversions_give_the_same_bytes(shared_site, http, speed, rate):
    wav, *again = await asyncio.gather(
        *(speak(http, shared_site, SHORT, speed=speed, sample_rate=rate) for _ in range(3))
    )
    assert again == [wav, wav]


@pytest.mark.parametrize("text", ["a\x00b", "你好", "٣", "ª", "<speak>&amp;</speak>", "\x01 5S [[a"])
async def test_odd_text_is_spoken_without_a_fault(shared_site, http, text):
    assert len(read_wav(await speak(http, shared_site, text))[0]) > 2000


ARENA_PROGRAM = """
import numpy, psutil
from omnibus_services.tts.piper import network, sessions
from tests.support.piper_library import fetch_voice_files

network.PiperNetwork(fetch_voice_files("piper").graph, threads=1)
arena, process, peaks = sessions.Arena._shared, psutil.Process(), []
before = process.memory_info().rss
for blocks in (2, 3, 2, 3):
    with arena.in_use():
        held = [arena._zeros.run(None, {"count": numpy.array([15 << 20])}) for _ in range(blocks)]
        peaks.append(process.memory_info().rss - before)
        del held
print(min(peaks), process.memory_info().rss - before)
"""


def test_the_arena_keeps_only_its_first_block():
    """It runs in a new process, since this one's heap has free pages that would hide the blocks."""
    peak, after = map(int, subprocess.check_output([sys.executable, "-c", ARENA_PROGRAM]).split())
    assert peak > 40e6
    assert after < 30e6
