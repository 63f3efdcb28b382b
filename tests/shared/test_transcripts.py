"""A transcript's subtitles have all of its text, at the times of its words."""

import pytest

from omnibus import Text
from omnibus.transcripts import Transcript, TranscriptionRequest


def cues(text, words, seconds=2):
    """Time the words far apart, so that each has a cue of its own."""
    transcript = Transcript()
    timed = [{"word": word, "start": seconds * n, "end": seconds * n + 0.1} for n, word in enumerate(words)]
    transcript.add(Text(text=text, segments=[{"start": 0, "end": 12, "text": text}], words=timed))
    return transcript.written_as("vtt", TranscriptionRequest(file=b"")).split("\n\n")[1:-1]


@pytest.mark.parametrize(
    ("text", "words", "expected"),
    [
        (' "No, no" - (no).', ["No", "no", "no"], ['"No,', 'no" -', "(no)."]),
        ("Dis « oui » ! ¿Qué?", ["Dis", "oui", "Qué"], ["Dis", "« oui » !", "¿Qué?"]),
        ("„Ja“, sagte er", ["Ja", "sagte", "er"], ["„Ja“,", "sagte", "er"]),
        ("他说：「你好」。", ["他说", "你好"], ["他说：", "「你好」。"]),
        ("One two three.", ["One", "2", "three"], ["One two", "three."]),
    ],
)
def test_punctuation_stays_with_its_word(text, words, expected):
    assert [cue.split("\n", 1)[1] for cue in cues(text, words)] == expected


@pytest.mark.parametrize(
    ("text", "words"),
    [("สวัสดีครับ ยินดี", ["สวัส", "ดี", "ครับ", "ยินดี"]), ("用iPhone吧 好", ["用", "i", "Phone", "吧", "好"])],
)
def test_spaces_are_where_the_model_wrote_them(text, words):
    assert [cue.split("\n", 1)[1] for cue in cues(text, words, 0.1)] == [text]


def test_without_word_times_a_segments_time_is_shared_out():
    assert cues(" This is the first one. And here is the next one.", []) == [
        "00:00:00.000 --> 00:00:05.500\nThis is the first one.",
        "00:00:05.750 --> 00:00:12.000\nAnd here is the next one.",
    ]
    assert cues(" \0", []) == []
