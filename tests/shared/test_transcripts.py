"""Whatever a model writes stays the text of its own cue, as FFmpeg reads the file."""

import io
import random
import unicodedata

import av
import pytest

from omnibus.transcripts import Transcript, TranscriptionRequest

PIECES = [
    *"\0\a\x1b\x7f\x85\x9b\r\n\u2028\u202e\u2066\ufeff -><&{}\\",
    "-->",
    "\n\n",
    "00:00:09,000",
    "<b>",
    "é",
]


def write(name, *texts):
    segments = [{"start": n, "end": n + 1, "text": text} for n, text in enumerate(texts)]
    return Transcript(segments=segments).written_as(name, TranscriptionRequest(file=b""))


def read_cues(name, written):
    """Return each cue as FFmpeg gives it to a renderer, with any markup in the form {\\b1}."""
    with av.open(io.BytesIO(written.encode()), format={"vtt": "webvtt"}.get(name, name)) as file:
        packets = [packet for packet in file.demux() if packet.size]
        return [cue.ass.decode().split(",", 8)[8] for packet in packets for cue in packet.decode()]


@pytest.mark.parametrize("name", ["srt", "vtt"])
def test_no_text_adds_a_cue_or_a_control_character(name):
    generator = random.Random(0)
    texts = ["Say " + "".join(generator.choices(PIECES, k=8)) for _ in range(500)]
    written = write(name, *texts)
    assert written.count("-->") == len(read_cues(name, written)) == len(texts)
    assert {each for each in written if unicodedata.category(each) in ("Cc", "Cf", "Zl")} <= {"\n", "\u2060"}


@pytest.mark.parametrize("name", ["srt", "vtt"])
def test_markup_is_shown_as_text(name):
    text = '<b>A</b> & <font color="red">B'
    (cue,) = read_cues(name, write(name, text))
    assert cue.replace("\u2060", "") == text


def test_a_players_own_commands_are_broken_up_in_srt():
    (cue,) = read_cues("srt", write("srt", r"{\an8}A\NB"))
    assert cue == "{\u2060\\\u2060an8}A\\\u2060NB"


def test_a_segment_with_no_text_has_no_cue_and_other_scripts_keep_their_joiners():
    assert write("srt", " \0", "می\u200cروم") == "1\n00:00:01,000 --> 00:00:02,000\nمی\u200cروم\n\n"
