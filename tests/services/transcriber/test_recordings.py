"""Transcribes recordings with noise, music, quiet speakers and two languages, on the default checkpoint."""

import subprocess
from itertools import groupby

import numpy as np
import pytest

from omnibus_services.media.audio_io import decode_mono
from omnibus_services.transcriber.whisper.decoding import WindowDecoder
from tests.support.recordings import said
from tests.support.sound import word_error_rate, words_of
from tests.support.texts import EIGHT
from tests.support.tools import require_tool
from tests.support.transcribers import load_transcriber, run_transcriber

pytestmark = pytest.mark.real_weights
RATE = 16_000
GERMAN = (
    "Ich habe heute leider keine Zeit, weil ich noch arbeiten muss. "
    "Vielleicht können wir uns nächste Woche treffen und zusammen etwas essen."
)


async def transcribe(*pieces, **fields):
    return await run_transcriber(load_transcriber("openai/whisper-base"), np.concatenate(pieces), **fields)


def espeak(text, voice):
    command = [*require_tool("espeak-ng"), "-v", voice, "-s", "150", "--stdout", text]
    return decode_mono(subprocess.check_output(command), "file", RATE, 30)


def hiss(seconds):
    return np.random.default_rng(1).normal(0, 0.01, round(seconds * RATE))


def clicks(seconds):
    return 0.8 * (np.arange(seconds * RATE) % (RATE // 4) == 0)


def music(seconds):
    """Return plucked chords, two to the second."""
    time = np.arange(RATE // 2) / RATE
    roots = np.random.default_rng(1).choice([196, 220, 262, 294, 330], 2 * seconds)
    partials = [(ratio * number, 0.08 / number) for ratio in (1, 1.26, 1.5) for number in range(1, 6)]
    chords = [sum(level * np.sin(2 * np.pi * root * n * time) for n, level in partials) for root in roots]
    return np.ravel(chords * np.exp(-5 * time))


@pytest.fixture
def encoded(monkeypatch):
    """Lists the length of each window that the model encodes."""
    load_transcriber("openai/whisper-base")
    lengths, encode = [], WindowDecoder.encode

    def record(self, slot, samples, options):
        lengths.append(len(samples) / RATE)
        return encode(self, slot, samples, options)

    monkeypatch.setattr(WindowDecoder, "encode", record)
    return lengths


@pytest.mark.parametrize(
    "texts", [EIGHT[2:4], ["If it rains tomorrow,", "we will stay at home."]], ids=["sentences", "clauses"]
)
async def test_no_segment_or_word_lies_in_a_pause_of_hiss(texts):
    first, second = map(said, texts)
    transcript = await transcribe(first, hiss(12), second, timestamp_granularities=["segment", "word"])
    end = len(first) / RATE
    spans = [(segment["start"], segment["end"]) for segment in transcript.segments]
    np.testing.assert_allclose(spans, [(0, end), (end + 12, end + 12 + len(second) / RATE)], atol=0.4)
    assert [words_of(segment["text"]) for segment in transcript.segments] == list(map(words_of, texts))
    assert all(word["end"] < end + 0.3 or word["start"] > end + 11.7 for word in transcript.words)


@pytest.mark.parametrize("pause", [0, 1])
async def test_a_speaker_30_db_quieter_is_kept(pause):
    pieces = [said(EIGHT[0]), said(EIGHT[2]) / 31.6, said(EIGHT[3]), said(EIGHT[4]) / 31.6]
    transcript = await transcribe(*(np.pad(piece, (0, pause * RATE)) for piece in pieces))
    assert word_error_rate(" ".join([EIGHT[0], *EIGHT[2:5]]), transcript.text) < 0.05


@pytest.mark.parametrize("sound", [clicks, music])
async def test_clicks_and_music_decode_nothing_even_with_a_prompt(sound):
    transcript = await transcribe(sound(5), prompt="Kubernetes, Prometheus and Grafana.")
    assert (transcript.text, transcript.end.usage.output_tokens, transcript.end.result) == ("", 0, None)


async def test_music_before_speech_gives_no_words_and_does_not_set_the_language():
    transcript = await transcribe(music(33), said(EIGHT[3]))
    assert words_of(transcript.text) == words_of(EIGHT[3])
    assert transcript.end.result["language"] == "en"
    assert transcript.segments[0]["start"] == pytest.approx(33, abs=0.4)


async def test_sparse_speech_shares_one_window(encoded):
    transcript = await transcribe(*(piece for text in EIGHT[1:5] for piece in (hiss(50), said(text))))
    assert [words_of(segment["text"]) for segment in transcript.segments] == list(map(words_of, EIGHT[1:5]))
    assert len(encoded) == 1


async def test_each_language_is_written_as_it_was_spoken():
    pause = np.zeros(RATE // 2)
    transcript = await transcribe(said(EIGHT[3]), pause, espeak(GERMAN, "de"), pause, said(EIGHT[2]))
    parts = [
        (language, "".join(segment["text"] for segment in segments))
        for language, segments in groupby(transcript.segments, lambda segment: segment["language"])
    ]
    assert [language for language, _ in parts] == ["en", "de", "en"]
    for (_, heard), text in zip(parts, [EIGHT[3], GERMAN, EIGHT[2]], strict=True):
        assert word_error_rate(text, heard) < 0.3


async def test_german_is_not_taken_for_a_related_language():
    german = "Guten Morgen, meine Damen und Herren. Der Zug nach Berlin hat heute leider Verspätung."
    transcript = await transcribe(said(EIGHT[3]), np.zeros(RATE // 2), espeak(german, "de"))
    assert [language for language, _ in groupby(s["language"] for s in transcript.segments)] == ["en", "de"]
    assert "Damen und Herren" in transcript.text


async def test_a_third_language_is_heard_between_two_others():
    pause, spanish = np.zeros(RATE // 2), "Por el momento, usted es la única persona en la conferencia."
    transcript = await transcribe(espeak(GERMAN, "de"), pause, espeak(spanish, "es"), pause, said(EIGHT[2]))
    languages = [language for language, _ in groupby(s["language"] for s in transcript.segments)]
    assert languages == ["de", "es", "en"]


async def test_a_given_language_holds_throughout():
    transcript = await transcribe(espeak(GERMAN, "de"), said(EIGHT[3]), language="de")
    assert {segment["language"] for segment in transcript.segments} == {"de"}


async def test_a_foreign_word_changes_no_language_and_costs_no_second_pass(encoded):
    pause = np.zeros(RATE)
    transcript = await transcribe(said(EIGHT[3]), pause, said("Ciao."), pause, said(EIGHT[2]))
    assert {segment["language"] for segment in transcript.segments} == {"en"}
    assert len(encoded) == 1


async def test_a_short_clip_is_encoded_once(encoded, monkeypatch):
    monkeypatch.delattr(WindowDecoder, "detect_languages")
    assert words_of((await transcribe(said("See you tomorrow."))).text) == ["see", "you", "tomorrow"]
    assert len(encoded) == 1


async def test_one_word_and_a_whisper_are_heard():
    assert words_of((await transcribe(said("Tomorrow.") / 30)).text) == ["tomorrow"]
    whispered = espeak("Good morning, how are you today?", "en-us+whisper")
    assert "morning" in words_of((await transcribe(whispered, language="en")).text)
