import random

import pytest

from omnibus import OmnibusError
from omnibus_services.thinker.output_parser import CALL, THINK, OutputParser

ONE = '<tool_call>\n{"name": "f", "arguments": {"a": "é"}}\n</tool_call>'


def read(text, seed, stops=(), inside=None, one_call=False, cut=False):
    reader, frames, chance = OutputParser(stops, [THINK, CALL], inside, one_call), [], random.Random(seed)
    while not reader.done:
        size = chance.randint(1, 9)
        piece, text = text[:size], text[size:]
        frames.append(reader.read(piece, last=not text, cut=cut and not text))
    calls = [tuple(call["function"].values()) for frame in frames for call in frame.tool_calls or ()]
    return "".join(frame.text for frame in frames), "".join(frame.reasoning or "" for frame in frames), calls


@pytest.mark.parametrize(
    ("text", "settings", "expected"),
    [
        ("a < b <tool", {}, ("a < b <tool", "", [])),
        ("one EN two END three", {"stops": ["three", "END"]}, ("one EN two ", "", [])),
        ("almost EN", {"stops": ["END"]}, ("almost EN", "", [])),
        ("<think>\nwhy</think>\n\nSo.", {}, ("So.", "why", [])),
        ("\nwhy</think> So.", {"inside": THINK}, ("So.", "why", [])),
        (f"Wait.{ONE}\n{ONE}", {}, ("Wait.", "", [("f", '{"a": "é"}')] * 2)),
        (f"{ONE}\n{ONE}", {"one_call": True}, ("", "", [("f", '{"a": "é"}')])),
        (f"Wait.{ONE[:25]}", {"cut": True}, ("Wait.", "", [])),
    ],
)
def test_the_result_is_the_same_however_the_text_is_cut(text, settings, expected):
    for seed in range(30):
        assert read(text, seed, **settings) == expected


def test_a_garbled_call_is_a_failure_and_no_answer():
    with pytest.raises(OmnibusError, match="tool call"):
        read("<tool_call>weather please</tool_call>", 0)
