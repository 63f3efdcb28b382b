"""A full stop ends a sentence only where a reader would end it, however the text arrives."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from omnibus.text import TextSplitter
from tests.shared.test_text_splitter import split_text

# A bar marks each end of a sentence.
TEXTS = [
    "Am 3. Oktober ist frei.|Das gilt z. B. Schülern, d. h. Kindern.",
    "Berlin, 9. November 1989.|Sie wurde zur 12. Präsidentin gewählt.",
    "Vom 1. bis 3. Mai spielt der 1. FC Köln.|Im 19. und 20. Jh. war das anders.",
    "Es kamen ca. 5 Leute in die Hauptstr. 12, Haus Nr. 4.|Es kostet 5 Mio. Euro inkl. Steuer.",
    "Es kostet 5 Mio.|Das ist viel.",
    "Ich nehme die 3.|Dann steige ich um.",
    "Es sind 20 °C.|Morgen regnet es.",
    "Das Spiel endete 2:1.|Mai war vorbei.",
    "Er starb 44 v. Chr. in Rom, nicht am 3. 10. 1990.",
    "M. Dupont et M. Le Gall lisent p. 12, cf. Hugo, en 52 av. J.-C. déjà.|Il en reste 3.|Paul part.",
    "El Sr. García y la Dra. Ruiz viven en el 1.º de la Avda. Mayor.|Vea la pág. 4, p. ej. Madrid.",
    "Viajó a EE. UU. en mayo.|¿Cuándo vuelve?",
    "He was 3.|Then he left.",
    "I am 30.|Peter is 25.",
    "She turned 30.|August was hot.",
    "It is at 12 Main St.|Boston is near.",
    "Take 5th St.|Traffic is light.",
    "Go to 12 Main St. NW or 9 Elm St. Suite 4.",
    "We met in St. Louis.|In 1980 Mount St. Helens erupted.|On 17 March St. Patrick is honoured.",
    "It is on Main St.|Turn left at 4 Elm Dr.|Then ask Dr. He.",
    "We need Plan B.|Then J. K. Rowling can go.",
    "Meet John Smith Sr.|He is old.",
    "Solve for x.|Check it at 5 p.m.|Nobody else will.",
    "Locked?|No.|4 keys are missing.",
    "Which bus?|No. 4 goes there.",
    "A. The first choice.",
    "Gov. Smith cited Roe v. Wade, Vol. II, on Mon. Jan. 5 in Apt. 4.|We saw the Sun.|Mars was next.",
    "It took 5 s.|I waited.|Vivió en el s. XIX.",
]


@pytest.mark.parametrize("marked", TEXTS)
def test_sentences_end_where_marked_whether_the_text_comes_whole_or_by_characters(marked):
    text = marked.replace("|", " ")
    assert split_text([text], "sentence") == marked.split("|")
    assert split_text(text, "sentence") == marked.split("|")


@settings(max_examples=200, derandomize=True)
@given(
    st.lists(st.sampled_from(" ".join(TEXTS).replace("|", " ").split()), max_size=30),
    st.sampled_from(["sentence", "clause"]),
)
def test_any_order_of_those_words_is_split_alike_whole_and_by_characters(words, granularity):
    text = " ".join(words)
    assert split_text(text, granularity) == split_text([text], granularity)


def test_only_a_doubtful_full_stop_waits_for_the_whole_next_word():
    splitter = TextSplitter()
    splitter.add("He left. S")
    assert splitter.take() == "He left."
    splitter.add("he was 3. Th")
    assert splitter.take() is None
    splitter.add("en ")
    assert splitter.take() == "She was 3."
