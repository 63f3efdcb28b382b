"""The text splitter loses nothing, whatever the text and however it arrives."""

from hypothesis import given, settings
from hypothesis import strategies as st

from omnibus.text import MAX_SENTENCE_CHARACTERS, TextSplitter
from tests.support.fuzzing import prose


def split_text(additions, granularity):
    splitter, pieces = TextSplitter(granularity), []
    for addition in additions:
        splitter.add(addition)
        pieces += iter(splitter.take, None)
    splitter.complete = True
    return pieces + list(iter(splitter.take, None))


@settings(max_examples=300)
@given(prose, st.integers(1, 30), st.integers(1, 9), st.sampled_from(["sentence", "clause"]))
def test_the_splitter_keeps_every_letter_in_order_in_pieces_of_bounded_size(text, times, step, granularity):
    text *= times
    for additions in ([text], [text[at : at + step] for at in range(0, len(text), step)]):
        pieces = split_text(additions, granularity)
        assert "".join("".join(pieces).split()) == "".join(text.split())
        assert all(0 < len(piece) <= MAX_SENTENCE_CHARACTERS for piece in pieces)
