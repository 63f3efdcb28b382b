import sys

import pytest
import regex

from omnibus.visible_text import escape_hidden


def test_every_default_ignorable_character_is_hidden_alone_and_in_a_latin_name():
    everything = "".join(map(chr, range(sys.maxunicode + 1)))
    hidden = regex.findall(
        r"[\p{Default_Ignorable_Code_Point}\p{Bidi_Control}\p{Zl}\p{Zp}\u2800]", everything
    )
    assert len(hidden) > 4000
    names = [name for character in hidden for name in (character, f"A{character}n", f"An{character}")]
    assert [name for name in names if not escape_hidden(name).isascii()] == []


@pytest.mark.parametrize(
    "name",
    [
        "علی\u200cرضا",
        "ශ්\u200dරී",
        "അര്\u200dജുന്\u200d",
        "র\u200d্যাব",
        "ᠨᠠᠷ\u180eᠠ",
        "葛\U000e0100城",
        "山田\u3000太郎",
        "שרה",
        "👩🏽\u200d🚀",
        "👨\u200d👩\u200d👧",
        "🏳\ufe0f\u200d⚧\ufe0f",
        "❤\ufe0f 1\ufe0f\u20e3",
        "🏴\U000e0067\U000e0062\U000e0073\U000e0063\U000e0074\U000e007f",
    ],
    ids=ascii,
)
def test_scripts_and_emoji_keep_the_characters_that_shape_them(name):
    assert escape_hidden(name) == name


@pytest.mark.parametrize(
    "name",
    [
        "علی\u200c\u200cرضا",
        "علی\u202e",
        "🙂\u200d",
        "🙂\ufe0f\ufe0f",
        "🙂\U000e0067",
        "李\u200d龙",
        "\u17b4\u200d",
    ],
    ids=ascii,
)
def test_such_a_character_is_hidden_where_it_shapes_nothing(name):
    assert escape_hidden(name) != name
