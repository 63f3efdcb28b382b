"""Cues keep their limits and their words, and are cut where a reader expects, as FFmpeg reads the file."""

import io
import random
import unicodedata
from itertools import pairwise

import av
import pytest

from omnibus.subtitles import format_subtitles

both_formats = pytest.mark.parametrize("name", ["srt", "vtt"])


def timed(words, seconds=0.3, start=0):
    words = words.split() if isinstance(words, str) else words
    return [
        {"word": word, "start": start + n * seconds, "end": start + (n + 1) * seconds}
        for n, word in enumerate(words)
    ]


def read_cues(words, name="vtt"):
    """Return each cue's times in ms, and its text as FFmpeg gives it to a renderer, with markup as {\\b1}."""
    written = io.BytesIO(format_subtitles(words, name).encode())
    with av.open(written, format={"vtt": "webvtt"}.get(name, name)) as file:
        return [
            (packet.pts, packet.pts + packet.duration, cue.ass.decode().split(",", 8)[8].replace("\\N", "\n"))
            for packet in file.demux()
            if packet.size
            for cue in packet.decode()
        ]


def texts(words, name="vtt"):
    return [text for _, _, text in read_cues(words, name)]


def test_the_two_formats():
    words = timed("Hello there.", start=3661.5) + timed("Bye.", start=3700)
    assert format_subtitles(words, "srt") == (
        "1\n01:01:01,500 --> 01:01:02,100\nHello there.\n\n2\n01:01:40,000 --> 01:01:40,300\nBye.\n\n"
    )
    assert format_subtitles(words[2:], "vtt") == "WEBVTT\n\n01:01:40.000 --> 01:01:40.300\nBye.\n\n"
    assert (format_subtitles([], "srt"), format_subtitles(timed([" \0"]), "vtt")) == ("", "WEBVTT\n\n")


@pytest.mark.parametrize(
    "cues",
    [
        ["The train left at nine.", "Nobody on the platform\nhad seen the driver arrive."],
        ["When the last of the guests\nhad finally gone home,", "we sat down in the kitchen and talked."],
        ["Yes. No. I see."],
        ["We went to see Dr. Watson about it."],
        ["“Is that really all there is?”", "She did not answer him at once."],
    ],
)
def test_cues_end_at_sentences_and_then_at_clauses(cues):
    assert texts(timed(" ".join(cues))) == cues


def test_a_long_clause_is_shared_evenly_and_leaves_no_orphan():
    cues = texts(timed("Well, " + "and then some more came along " * 3 + "too."))
    lengths = [len(line) for cue in cues for line in cue.split("\n")]
    assert len(cues) == 2
    assert min(lengths) >= 18


def test_a_short_pause_stands_in_for_a_comma():
    clauses = ["And so my fellow Americans", "ask not what your country can do for you,"]
    clauses.append("ask what you can do for your country.")
    words = timed(clauses[0], 0.4) + timed(clauses[1], 0.5, start=3) + timed(clauses[2], start=8)
    assert texts(words) == clauses


def test_no_cue_stays_up_through_a_pause():
    words = timed("It was") + timed("a dog.", start=2.1)
    assert read_cues(words) == [(0, 600, "It was"), (2100, 2700, "a dog.")]


def test_chinese_has_no_spaces_and_half_as_many_characters_on_a_line():
    words = [*"今天天气很", "好，", *"我们一起去公园里散步然后回家吃", "饭。"]
    assert "".join(texts(timed(words, 0.2))).replace("\n", "") == "".join(words)
    assert max(len(line) for cue in texts(timed(words, 0.2)) for line in cue.split("\n")) <= 21
    assert texts(timed("Say 你 好 or 안녕 하세요")) == ["Say 你好 or 안녕 하세요"]


def test_a_word_that_is_too_long_is_cut_and_shares_its_time():
    assert read_cues(timed(["x" * 168], 4)) == [
        (start, start + 2000, f"{'x' * 42}\n{'x' * 42}") for start in (0, 2000)
    ]
    assert texts(timed(["x" + "e\u0301" * 30])) == ["x" + "e\u0301" * 20 + "\n" + "e\u0301" * 10]
    assert read_cues(timed("Om", 20)) == [(0, 7000, "Om")]


@both_formats
@pytest.mark.parametrize("seed", range(10))
def test_any_words_keep_their_text_and_every_limit(name, seed):
    generator, words, clock = random.Random(seed), [], 0
    for _ in range(400):
        letters = generator.choices(generator.choice(["abcde", "Aé12", "你好の", "ab c"]), k=150)
        length = generator.choice([0, 1, 1, 2, 3, 4, 5, 7, 9, 14, 41, 42, 43, 150] + [4] * 20)
        word = "".join(letters[:length]) + generator.choice([*".,?。", *[""] * 12])
        seconds = generator.choice([0, 0.05, 0.2, 0.3, 0.3, 0.5, 0.9, 9 * generator.random()])
        words.append({"word": word, "start": clock, "end": clock + seconds})
        clock += seconds + generator.choice([-0.2, 0.1, 0.6, 1.6, 30, *[0] * 20])
    cues = read_cues(words, name)
    assert "".join("".join(text for _, _, text in cues).split()) == "".join(
        "".join(word["word"] for word in words).split()
    )
    for start, end, text in cues:
        assert 0 < end - start <= 7000
        assert len(lines := text.split("\n")) <= 2
        assert all(0 < len(line) <= 42 and line == line.strip() for line in lines)
    assert all(before[1] <= after[0] for before, after in pairwise(cues))
    for before, after in pairwise(words):
        if after["start"] - before["end"] > 10:
            middle = 500 * (before["end"] + after["start"])
            assert not any(start < middle < end for start, end, _ in cues)


@both_formats
def test_no_text_adds_a_cue_or_a_control_character(name):
    pieces = [*"\0\a\x1b\x7f\x85\x9b\r\n\u2028\u202e\u2066\ufeff -><&{}\\é", "-->", "\n\n", "00:00:09,000"]
    generator = random.Random(0)
    words = [
        word
        for n in range(500)
        for word in timed(["Say", "".join(generator.choices(pieces, k=6))], start=n * 9)
    ]
    written = format_subtitles(words, name)
    assert written.count("-->") == len(read_cues(words, name)) == 500
    assert {each for each in written if unicodedata.category(each) in ("Cc", "Cf", "Zl")} <= {"\n", "\u2060"}


@both_formats
def test_markup_is_shown_as_text(name):
    text = '<b>A</b> & <font color="red">B'
    assert [cue.replace("\u2060", "") for cue in texts(timed(text), name)] == [text]


def test_a_players_own_commands_are_broken_up_in_srt():
    assert texts(timed(r"{\an8}A\NB"), "srt") == ["{\u2060\\\u2060an8}A\\\u2060NB"]


def test_other_scripts_keep_their_joiners():
    assert texts(timed("می\u200cروم")) == ["می\u200cروم"]


def test_a_heading_ends_its_cue_and_a_title_stays_with_its_name():
    heading, text = timed("Chapter One"), timed("It was late.", start=1.4)
    assert [cue[2] for cue in read_cues(heading + text)] == ["Chapter One", "It was late."]
    ((*_, lines),) = read_cues(timed("They waited there for Dr. Lee until the evening came."))
    assert "Dr. Lee" in lines
