import pytest
from transformers.models.whisper.tokenization_whisper import TO_LANGUAGE_CODE

from omnibus_services.text.languages import EVERY_LANGUAGE, language_code, language_name


def test_the_table_has_every_name_and_language_that_whisper_has():
    expected = TO_LANGUAGE_CODE | {"javanese": "jv"}  # Whisper's own code, jw, is not the ISO one.
    assert {name: language_code(name) for name in expected} == expected
    assert list(EVERY_LANGUAGE) == sorted(set(expected.values()))
    assert tuple(map(language_code, EVERY_LANGUAGE)) == EVERY_LANGUAGE


@pytest.mark.parametrize(
    ("language", "code", "name"),
    [
        (" English ", "en", "English"),
        ("en_US", "en", "English"),
        ("zh-Hans", "zh", "Chinese"),
        ("mandarin", "zh", "Chinese"),
        ("Castilian", "es", "Spanish"),
        ("my", "my", "Burmese"),
        ("jw", "jv", "Javanese"),
        ("eng", "en", "English"),
        ("ENG-us", "en", "English"),
        ("deu", "de", "German"),
        ("ger", "de", "German"),
        ("fre", "fr", "French"),
        ("chi", "zh", "Chinese"),
        ("cmn", "zh", "Chinese"),
        ("yue", "yue", "Cantonese"),
        ("nob", "no", "Norwegian"),
        ("tgl", "tl", "Tagalog"),
        ("iw", "he", "Hebrew"),
        ("qqq", "qqq", None),
        ("und", None, None),
        ("Klingon", "klingon", None),
        ("Auto", None, None),
        ("", None, None),
        (None, None, None),
    ],
)
def test_any_spelling_of_a_language_gives_one_code_and_one_name(language, code, name):
    assert (language_code(language), language_name(language)) == (code, name)
