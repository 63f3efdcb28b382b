import random

import pytest

from omnibus import OmnibusError
from omnibus_services.thinker.output_parser import THINK_TAG, TOOL_CALL_TAG, OutputParser

ONE = '<tool_call>\n{"name": "f", "arguments": {"a": "é"}}\n</tool_call>'


def parse(text, seed, stops=(), open_tag=None, single_tool_call=False, truncated=False):
    parser, frames, rng = (
        OutputParser(stops, [THINK_TAG, TOOL_CALL_TAG], open_tag, single_tool_call),
        [],
        random.Random(seed),
    )
    while not parser.done:
        size = rng.randint(1, 9)
        piece, text = text[:size], text[size:]
        frames.append(parser.feed(piece, last=not text, truncated=truncated and not text))
    calls = [tuple(call["function"].values()) for frame in frames for call in frame.tool_calls or ()]
    return "".join(frame.text for frame in frames), "".join(frame.reasoning or "" for frame in frames), calls


@pytest.mark.parametrize(
    ("text", "settings", "expected"),
    [
        ("a < b <tool", {}, ("a < b <tool", "", [])),
        ("one EN two END three", {"stops": ["three", "END"]}, ("one EN two ", "", [])),
        ("almost EN", {"stops": ["END"]}, ("almost EN", "", [])),
        ("<think>\nwhy</think>\n\nSo.", {}, ("So.", "why", [])),
        ("\nwhy</think> So.", {"open_tag": THINK_TAG}, ("So.", "why", [])),
        (f"Wait.{ONE}\n{ONE}", {}, ("Wait.", "", [("f", '{"a": "é"}')] * 2)),
        (f"{ONE}\n{ONE}", {"single_tool_call": True}, ("", "", [("f", '{"a": "é"}')])),
        (f"Wait.{ONE[:25]}", {"truncated": True}, ("Wait.", "", [])),
    ],
)
def test_the_result_is_the_same_however_the_text_is_cut(text, settings, expected):
    for seed in range(30):
        assert parse(text, seed, **settings) == expected


def test_a_garbled_call_is_a_failure_and_no_answer():
    with pytest.raises(OmnibusError, match="tool call"):
        parse("<tool_call>weather please</tool_call>", 0)
