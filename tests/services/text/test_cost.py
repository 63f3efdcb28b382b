"""No text costs much more than another of its length. The tests count calls, and read no clock.

The steps of a regular expression cannot be counted. So each gets a text that takes it under a second in
linear time, and hours in quadratic time, which the tests' timeout would end.
"""

import asyncio
import cProfile
import random

import pytest

from omnibus import ChatRequest, text
from omnibus.protocol.requests import voices
from omnibus.protocol.requests.speech import MAX_INPUT_CHARACTERS
from omnibus_services.omni.hyperclovax.routing import _parse_tool_call
from omnibus_services.runtime.jobs import Wait
from omnibus_services.text.english.speller import normalize_english
from omnibus_services.text.markdown import strip_markdown
from omnibus_services.text.stream import SEGMENT_BYTES, TextStream
from omnibus_services.text.words import spoken_text
from omnibus_services.thinker import output_parser
from omnibus_services.tts.script import Script

SIGNS = [*"![]()*_~`<>&#\\|-.,: \n1a$。", "![", "](", "[a](", "<b>", "A. ", "Dr. ", "1. ", "> "]
UNSPOKEN = "<b>。" * 5000 + "Hello."


def count_calls(function, argument):
    with cProfile.Profile() as profile:
        function(argument)
    return sum(entry.callcount for entry in profile.getstats())


def split_by_character(written):
    splitter = text.TextSplitter("clause")
    for character in written:
        splitter.add(character)
        while splitter.take():
            pass


@pytest.mark.parametrize(
    ("function", "limit"), [(strip_markdown, 100), (normalize_english, 30), (split_by_character, 30)]
)
def test_a_repeated_pattern_takes_few_calls_for_each_character(function, limit):
    generator, length = random.Random(0), text.MAX_SENTENCE_CHARACTERS
    for pattern in SIGNS + ["".join(generator.choices(SIGNS, k=generator.randint(2, 3))) for _ in range(100)]:
        assert count_calls(function, (pattern * length)[:length]) < limit * length, pattern


def test_text_without_a_word_is_not_parsed():
    script = Script("![" * (MAX_INPUT_CHARACTERS // 2), language="en")
    assert count_calls(list, script.next_sentence()) < 2 * MAX_INPUT_CHARACTERS


@pytest.mark.parametrize("stop", [".", "!?", "。"])
def test_a_run_of_stops_is_searched_once(stop):
    assert not text._SENTENCE_END.search(stop * 2_000_000)


def test_a_run_of_digits_is_searched_once():
    assert normalize_english("1" * 200_000).split() == ["one"] * 200_000


def test_a_blend_of_voices_is_searched_once():
    assert not voices._BLEND_PART.fullmatch(" " * 1_000_000 + ")")


def test_arguments_that_are_never_closed_are_searched_once():
    request = ChatRequest.parse({"messages": [{"role": "user", "content": "Hi"}]})
    unclosed = "<arg_key>b</arg_key><arg_value>" * 200_000
    call = _parse_tool_call(request, f"f\n<arg_key>a</arg_key><arg_value>1</arg_value>{unclosed}")
    assert call["function"] == {"name": "f", "arguments": '{"a": 1}'}


def test_a_long_tool_call_is_searched_once(monkeypatch):
    searched, split = [], output_parser._split_at_marker

    def counted(written, markers):
        searched.append(len(written))
        return split(written, markers)

    monkeypatch.setattr(output_parser, "_split_at_marker", counted)
    parser = output_parser.OutputParser([], ["<tool_call>"], None, single_tool_call=False)
    written = f'<tool_call>{{"name": "f", "arguments": "{"a<" * 1000}"}}</tool_call>'
    *_, last = map(parser.feed, written)
    assert last.tool_calls[0]["function"] == {"name": "f", "arguments": "a<" * 1000}
    assert sum(searched) < 5 * len(written)


def test_a_job_lets_others_run_while_it_skips_sentences_with_nothing_to_say():
    def job():
        yield (yield from Script(UNSPOKEN, language="en").next_sentence())

    *waits, sentence = job()
    assert (sentence, {type(wait) for wait in waits}) == ("Hello.", {Wait})
    assert len(waits) > 100


async def test_the_event_loop_runs_while_such_sentences_are_skipped():
    reading = asyncio.create_task(anext(TextStream(UNSPOKEN, language="en").parts(SEGMENT_BYTES)))
    turns = 0
    while not reading.done():
        turns += 1
        await asyncio.sleep(0)
    assert (spoken_text(reading.result()[1]), turns > 100) == ("Hello.", True)


@pytest.mark.real_weights
async def test_a_worker_speaks_what_follows_such_sentences(shared_site, http):
    for unspoken in ("![" * 49_000 + "\n\n", "<b>。" * 500):
        replies = [
            await http.post(shared_site.front.speech, json={"input": written + "Hello.", "seed": 1})
            for written in (unspoken, "")
        ]
        assert [reply.status_code for reply in replies] == [200, 200]
        assert len(replies[0].content) == len(replies[1].content)
