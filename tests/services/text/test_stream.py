import pytest

from omnibus_services.text.stream import TextStream
from omnibus_services.text.words import spoken_text


@pytest.mark.parametrize(
    ("text", "size", "segments"),
    [
        ("One two three, four five six seven. Go.", 0, ["One two three,", "four five six", "seven.", "Go."]),
        ("Hi. One two three, four five. Go.", 14, ["Hi.", "One two three,", "four five. Go."]),
        ("一二三四，五六七八九十百千。", 0, ["一二三四，", "五六七八九十", "百千。"]),
        ("一二三四五六。", 0, ["一二三四五六"]),
    ],
)
async def test_a_sentence_that_is_too_long_is_cut_and_loses_no_word(text, size, segments):
    stream = TextStream(text, max_sentence_bytes=18)
    assert [spoken_text(words) async for _, words in stream.parts(size)] == segments
