import pytest

from omnibus.protocol.requests.voices import blend_parts
from omnibus_services.tts.kokoro.adapter import _cut_pieces
from omnibus_services.tts.kokoro.phonemes import ipa_to_kokoro


def test_the_weights_of_a_blend_are_normalised():
    assert blend_parts("a(3)+b") == [("a", 0.75), ("b", 0.25)]


@pytest.mark.parametrize("name", ["a(0)", "a+", "a(-1)+b", "a(nan)"])
def test_a_malformed_blend_has_no_parts(name):
    assert blend_parts(name) == []


def test_ipa_is_respelt_in_kokoros_alphabet():
    assert ipa_to_kokoro("tʃˈɔɪs ɡˈoʊ fˈɜːst", "en-us") == "ʧˈYs ɡˈO fˈɜɹst"


def test_an_overlong_sentence_is_cut_after_a_clause_and_one_without_sounds_is_dropped():
    clause = "bˈæd " * 40 + "ˈɛnd,"
    assert _cut_pieces([list(f"{clause} {clause} "), [], list(". ")]) == [clause, clause]
