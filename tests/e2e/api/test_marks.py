"""Marks and SSML in a text that the socket or `say` splits into several requests."""

from itertools import groupby

import numpy as np
import pytest

from tests.support.processes import fork_omnibus
from tests.support.sound import read_wav

PLAIN, NOVA = 0.5, 0.25  # These are the levels of the stand-in's voices. It speaks a word in 0.25 s.
MARKED = "One. [voice:Nova]Two, too. Three[pause:1.5s] four. [rate:0.5]Five. Six."
SSML = (
    '<speak>One. <voice name="Nova">Two, too. Three<break time="1.5s"/> four. '
    '<prosody rate="50%">Five. Six. </prosody></voice>\n</speak>'
)


def levels(samples):
    """Return the runs of one level, each with its length in seconds."""
    peaks = [
        round(4 * float(abs(step).max())) / 4 for step in np.array_split(samples, round(len(samples) / 800))
    ]
    return [(level, pytest.approx(len(list(run)) / 20, abs=0.11)) for level, run in groupby(peaks)]


def heard(messages):
    return levels(np.frombuffer(b"".join(m for m in messages if isinstance(m, bytes)), "<i2") / 32768)


async def configure(stream, **config):
    await stream.send("session.config", model="tone", response_format="pcm", **config)


async def utter(stream, texts):
    for text in texts:
        await stream.send("input.text", text=text)
    await stream.send("input.done")
    return await stream.until("session.done")


def values(messages, key):
    return [message[key] for message in messages if isinstance(message, dict) and key in message]


@pytest.mark.parametrize("granularity", ["none", "sentence", "clause"])
@pytest.mark.parametrize(
    ("field", "text"), [("allow_voice_tags", MARKED), ("ssml", SSML)], ids=["marks", "ssml"]
)
async def test_marks_hold_across_pieces_when_the_text_comes_by_the_letter(stream, granularity, field, text):
    await configure(stream, split_granularity=granularity, **{field: True})
    assert heard(await utter(stream, text)) == [(PLAIN, 0.25), (NOVA, 0.75), (0, 1.5), (NOVA, 1.25)]
    assert heard(await utter(stream, ["Again."])) == [(PLAIN, 0.25)]


async def test_a_paragraph_pauses_and_its_blank_line_is_not_in_the_sentences_text(stream):
    await configure(stream, split_granularity="sentence")
    messages = await utter(stream, "One. Two.\n\nThree.")
    assert values(messages, "sentence_text") == ["One.", "Two.", "Three."]
    assert [level for level, _ in heard(messages)] == [PLAIN, 0, PLAIN]


@pytest.mark.parametrize("rest", ["</voice> Three. Four.</speak>", ""], ids=["mismatched", "unclosed"])
async def test_bad_ssml_gets_one_error_and_spoils_only_its_utterance(stream, rest):
    await configure(stream, split_granularity="sentence", ssml=True)
    messages = await utter(stream, ["<speak>One. Two", *rest])
    (error,) = values(messages, "message")
    assert ("SSML is not valid" in error, values(messages, "sentence_text")) == (True, ["One."])
    assert values(await utter(stream, ["<speak>Fine.</speak>"]), "sentence_text") == ["Fine."]


@pytest.mark.parametrize(
    ("name", "text", "flags"),
    [
        ("a.txt", "[voice:Nova]{}", ["--voice-tags"]),
        ("a.SSML", '<?xml version="1.0"?><speak><voice name="Nova">{}</voice></speak>', []),
        ("a.xml", '<?xml version="1.0"?><speak><voice name="Nova">{}</voice></speak>', ["--ssml"]),
        ("a.txt", "{}", ["--volume", "0.5", "--encoding", "cp1250"]),
    ],
)
def test_say_keeps_a_setting_across_the_passages_of_a_long_file(shared_site, tmp_path, name, text, flags):
    (tmp_path / name).write_text(text.format(" ".join(["Antidisestablishmentarianism."] * 80)))
    result = fork_omnibus(
        "say", "--file", name, *flags, "--model", "tone", "--nats", shared_site.nats, cwd=tmp_path
    )
    assert result.returncode == 0, result.stderr
    assert levels(read_wav((tmp_path / "speech.wav").read_bytes())[0]) == [(NOVA, 20)]
