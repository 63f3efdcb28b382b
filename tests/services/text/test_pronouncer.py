"""Tests IPA words and the matching of phonemes with words, on the real espeak-ng."""

import random
import re

import pytest
from piper.phoneme_ids import DEFAULT_PHONEME_ID_MAP

from omnibus.errors import OmnibusError
from omnibus_services.text.ipa import to_espeak
from omnibus_services.text.phonemizer import Phonemizer
from omnibus_services.text.pronouncer import Pronouncer
from omnibus_services.text.words import Word, split_words


@pytest.fixture(scope="module")
def pronouncer():
    phonemizer = Phonemizer()
    return lambda voice="en-us", respell=None, **settings: Pronouncer(
        phonemizer, {"espeak": {"voice": voice}, **settings}, DEFAULT_PHONEME_ID_MAP, respell
    )


def words_of(text):
    """Split a text in which `{word|ipa}` has a pronunciation."""
    words = []
    for index, part in enumerate(re.split("[{}]", text)):
        written, _, ipa = part.partition("|")
        words += [Word(written, written, ipa)] if index % 2 else split_words(part)
    return words


def said(pronouncer, text):
    return "|".join(map("".join, pronouncer.phonemize(words_of(text))))


def phonemes_by_word(pronouncer, words, pieces=None):
    """Give each phoneme one second, so that a word's times are its place among the phonemes."""
    pieces = pieces or pronouncer.phonemize(words)
    timer, flat, found, text = pronouncer.word_timer(words, pieces), [], [], ""
    for piece in pieces:
        flat += piece
        for frame in timer.time_piece(range(len(piece) + 1), len(piece), len(piece)):
            text += frame.text
            for word in frame.words:
                start, end = (round(word[edge]) + len(flat) for edge in ("start", "end"))
                found.append((word["word"], "".join(flat[start:end])))
    assert text == "".join(word.written for word in words)
    return found


@pytest.mark.parametrize(
    ("voice", "word", "forms"),
    [
        ("en-us", "teacher", ["ˈtiː.tʃɚ", "ˈtit͡ʃər", "'ti:tʃə(r)", "tˈiʧəɹ", "/ˈtiːtʃəʳ/"]),
        ("en", "teacher", ["ˈtiː.tʃə(r)", "ˈtiːt͜ʃəʳ", "tˈiːʧə"]),
        ("en-us", "girl", ["gɝl", "ɡɜrl", "ɡɜː(ɹ)l", "ɡˈɜɹl", "ɡɝːɫ"]),
        ("en-us", "bread", ["bred", "brɛd"]),
        ("en-us", "bottle", ["ˈbɑː.t̬l̩", "bˈɑTᵊl"]),
        ("en-us", "playground", ["ˈpleɪ.graʊnd", "plˈAɡɹWnd"]),
        ("en", "goat", ["ɡoʊt", "ɡˈQt", "ɡˈOt"]),
        ("en", "cat", ["kæt"]),
        ("de", "nicht", ["nɪçt", "nɪc\u0327t"]),
        ("de", "Haus", ["haʊ̯s"]),
        ("fr", "bonjour", ["bɔ̃.ʒuʁ"]),
        ("es", "perro", ["ˈpe.ro"]),
    ],
)
def test_dictionary_ipa_becomes_what_espeak_writes_for_the_word(pronouncer, voice, word, forms):
    assert {to_espeak(form, voice) for form in forms} == {said(pronouncer(voice), word)}


@pytest.mark.parametrize(
    ("voice", "text"),
    [
        ("en-us", "The {apple|ˈæp.əl} and the {pear|pɛr} fell to the floor of the {barn|bɑrn}."),
        (
            "en-us",
            '"{Bread|bred}," she said. {Cheese|tʃiz}? No: {fish|fɪʃ} ({cod|kɑd}), {fish|fɪʃ} {soup|sup}!',
        ),
        ("en-us", "It is {Jack|dʒæk}'s, {Tom|tɑm}’s or {Rose|roʊz}'s."),
        ("en-us", "A bazkomflig is an azkomflig, not a {bird|bɝd} or an {egg|eg}."),
        ("en", "For {ever|ˈevə(r)}, in 1984."),
        ("de", "Das {Haus|haʊ̯s} ist {nicht|nɪçt}."),
        ("es", "El {perro|ˈpe.ro} come."),
    ],
)
def test_a_words_own_pronunciation_changes_nothing_in_its_sentence(pronouncer, voice, text):
    plain = re.sub(r"\{(\w+)\|.*?\}", r"\1", text)
    assert said(pronouncer(voice), text).replace("ɪz.", "ᵻz.") == said(pronouncer(voice), plain)


def test_a_pronunciation_takes_its_words_place(pronouncer):
    words = words_of("Try {Worcester|wˈʊstər}-style {Kokoro|kˈOkəɹO}'s sauce.")
    assert phonemes_by_word(pronouncer(), words) == [
        ("Try", "tɹˈaɪ"),
        ("Worcester-style", "wˈʊstɚstˈaɪl"),
        ("Kokoro's", "kˈoʊkəɹoʊz"),
        ("sauce.", "sˈɔːs"),
    ]


@pytest.mark.parametrize(
    ("ipa", "named"),
    [
        ("ka☃t", "snowman"),
        ("káːt", "acute"),
        ("k$t", "dollar"),
        ("kæt2", "two"),
        ("KAT", "K"),
        ("ˈ.", "no sounds"),
    ],
)
def test_a_symbol_that_the_voice_lacks_is_refused(pronouncer, ipa, named):
    for refuse in (pronouncer().check_ipa, lambda ipa: pronouncer().phonemize([Word("cat", "cat", ipa)])):
        with pytest.raises(OmnibusError, match=named) as refusal:
            refuse(ipa)
        assert refusal.value.param == "input"


def test_a_sound_that_a_respelling_would_drop_is_refused(pronouncer):
    with pytest.raises(OmnibusError, match="tilde"):
        pronouncer(respell=lambda ipa: ipa.replace("\u0303", "")).check_ipa("bɔ̃")


def test_a_voice_without_ipa_refuses_it_and_still_times_words(pronouncer):
    letters = pronouncer(phoneme_type="text")
    with pytest.raises(OmnibusError, match="not IPA"):
        letters.check_ipa("kæt")
    assert phonemes_by_word(letters, split_words("a cat, too")) == [
        ("a", "a"),
        ("cat,", "cat"),
        ("too", "too"),
    ]


def test_joined_and_expanded_words_get_their_own_phonemes(pronouncer):
    words = split_words("Out of the box — for a while — 42 & more. It was to be.")
    assert phonemes_by_word(pronouncer(), words) == [
        ("Out", "ˌaʊɾ"),
        ("of", "əv"),
        ("the", "ðə"),
        ("box —", "bˈɑːks"),
        ("for", "fɚɹ"),
        ("a", "ə"),
        ("while —", "wˈaɪl"),
        ("42", "fˈɔːɹɾi tˈuː"),
        ("&", "ænd"),
        ("more.", "mˈɔːɹ"),
        ("It", "ɪt"),
        ("was", "wʌz"),
        ("to", "tə"),
        ("be.", "bˈiː"),
    ]


def test_cuts_change_no_words_phonemes(pronouncer):
    words = words_of('He paid 1234567 for "it" or {that|ðæt}, or so — they say.')
    (whole,) = pronouncer().phonemize(words)
    expected = phonemes_by_word(pronouncer(), words)
    for cut in (place for place, phoneme in enumerate(whole) if phoneme == " "):
        assert phonemes_by_word(pronouncer(), words, [whole[: cut + 1], whole[cut + 1 :]]) == expected


@pytest.mark.parametrize(
    ("voice", "vocabulary"),
    [
        ("en-us", "a I the an at are or our to too read that had he her is as eye owe a, it. area idea"),
        ("en", "a I the an at are or our to too read that had he her is as eye owe a, it. area idea"),
        ("fr", "les amis ont un à y a et est eu où grand homme, été en an."),
        ("de", "er es ein eine in im an am Ei der die, und oder aber."),
        ("es", "a y o e la el de un una va ha, agua ella ahora."),
    ],
)
def test_words_that_espeak_keeps_apart_are_found_exactly(pronouncer, voice, vocabulary):
    """Short words that sound alike, and change with their neighbours, are the hardest to match."""
    generator, right, count = random.Random(0), 0, 0
    for _ in range(150):
        words = split_words(" ".join(generator.choices(vocabulary.split(), k=8)))
        sentences = " ".join(map("".join, pronouncer(voice).phonemize(words)))
        apart = [word.strip(".,-") for word in sentences.split()]
        if len(apart) == len(words):
            found = [phonemes for _, phonemes in phonemes_by_word(pronouncer(voice), words)]
            right, count = right + (found == apart), count + 1
    assert count > 50
    assert right / count > 0.98
