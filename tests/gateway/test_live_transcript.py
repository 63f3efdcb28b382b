"""Which words are sent early, when each pass of a transcriber elsewhere gives a set text."""

import asyncio

import pytest

from omnibus_gateway.realtime.input_buffer import InputBuffer
from omnibus_gateway.realtime.live_transcript import LiveTranscript, join_texts


async def deltas_of(passes, final, delay="medium"):
    sent, texts, buffer = [], iter(passes), InputBuffer(8000)

    async def transcribe(_):
        return [{"text": next(texts)}]

    async with asyncio.TaskGroup() as tasks:
        live = LiveTranscript(buffer, 0, transcribe, tasks, delay, sent.append)
        for _ in passes:
            buffer.append(bytes(16_000))
            live.advance(buffer.end_ms)
            await asyncio.sleep(0.01)
    return [*sent, live.unreported(final)]


@pytest.mark.parametrize(
    ("passes", "final", "sent"),
    [
        (
            ["The more.", "The morning train.", "The morning train leaves."],
            "The morning train leaves now.",
            ["The", " morning", " train leaves now."],
        ),
        (
            ["morning train lee", "morning train leaves"],
            "The morning train leaves.",
            ["morning train", " leaves."],
        ),
        (["A the train lee", "A the train leaves"], "The train leaves now.", ["A the train", " leaves now."]),
        (["你好，世", "你好，世界"], "你好，世界。", ["你好，世", "界。"]),
    ],
    ids=["agreement", "a word added", "a word dropped", "no spaces"],
)
async def test_a_word_is_sent_once_when_two_passes_agree_on_it(passes, final, sent):
    assert await deltas_of(passes, final) == sent


async def test_a_low_delay_holds_back_only_the_last_word():
    assert await deltas_of(["The morning tray"], "The morning train.", "low") == ["The morning", " train."]


def test_transcripts_are_joined_with_a_space_where_the_script_has_them():
    assert (join_texts("One.", "Two."), join_texts("一。", "二。"), join_texts("", " a")) == (
        "One. Two.",
        "一。二。",
        "a",
    )
