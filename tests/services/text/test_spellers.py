"""A model that cannot read digits gets them spelt out, in the language that the letters suggest."""

import pytest

from omnibus_services.text.readings import apply_readings
from omnibus_services.text.spellers import spell_chinese_or_english, spell_multilingual


@pytest.mark.parametrize(
    ("text", "language", "spoken"),
    [
        ("I have 3 cats.", "und", "I have three cats."),
        ("有2个人，涨了30%。", "und", "有两个人，涨了百分之三十。"),
        ('他说"我有3个"，在a\\b。', "zh", '他说"我有三个"，在a\\b。'),
        ("2024年", "zh", "二零二四年"),
        ("Ich habe 3 Katzen.", "de", "Ich habe drei Katzen."),
        ("Ik heb 3 katten.", "nl", "Ik heb 3 katten."),
        ("J'ai 3 frères.", "und", "J'ai 3 frères."),
        ("猫が3匹います。", "und", "猫が3匹います。"),
    ],
)
def test_numbers_are_spelt_out_only_in_a_language_that_has_a_speller(text, language, spoken):
    assert apply_readings(text, spell_multilingual(text, language)) == spoken


def test_a_model_of_two_languages_takes_accented_letters_for_english():
    for text, spoken in {"The café has 25.": "The café has twenty-five.", "25。": "二十五。"}.items():
        assert apply_readings(text, spell_chinese_or_english(text, "und")) == spoken


def test_a_look_alike_letter_does_not_hide_that_a_text_is_english():
    written = "We\u02bcll take 2 😀."
    assert apply_readings(written, spell_multilingual(written, "und")) == "We'll take two."
