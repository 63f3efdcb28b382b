"""Look-alike characters, emoji and citation marks are read in the same way in every language."""

import pytest

from omnibus_services.text.readings import apply_readings
from omnibus_services.text.spellers import spell_by_language, spell_multilingual

READINGS = {
    "We\u02bcll see, it´s ﬁne": "We'll see, it's fine",
    "𝐁𝐨𝐥𝐝 ＡＢ, co\u00adop, e\u2011mail": "Bold AB, coop, e-mail",
    "Good 😀 day 🎉🎉 👍🏽!": "Good day!",
    "Good😀day": "Good day",
    "🚀Go, 👨‍👩‍👧 🇩🇪 🤷‍♀️ team ❤️.": "Go, team.",
    "Step 1️⃣ of 2➕2": "Step 1 of 2+2",
    "hands [1][2].": "hands.",
    "Studies [1] say so, as shown [3]. Paris.[4]": "Studies say so, as shown. Paris.",
    "It was so.[12] Then[3], [4] more [5, 7–9] came[citation needed].": "It was so. Then more came.",
    "It is[^1] here【4:0†source】.": "It is here.",
    "研究表明[1]，很好😀我有3个。": "研究表明，很好我有3个。",
}
UNCHANGED = [
    "x[1] and my_list[2][3]",
    "It returns [1, 2, 3].",
    "As shown in [3].",
    "Press [1] for sales, [2] for support, or press [3].",
    "Choose option [1] or option [2].",
    "Select [3] and hit Enter.",
    "Open door [3] now.",
    "[0] © 5 ♠",
    "می\u200cروم",
]


@pytest.mark.parametrize("language", ["und", "nl"])
@pytest.mark.parametrize(("written", "spoken"), [*READINGS.items(), *zip(UNCHANGED, UNCHANGED, strict=True)])
def test_a_language_without_classes_loses_only_what_is_not_spoken(written, spoken, language):
    assert apply_readings(written, spell_by_language(written, language)) == spoken


def test_chinese_loses_them_too():
    written = "研究表明[1]，有2个😀。"
    assert apply_readings(written, spell_multilingual(written, "und")) == "研究表明，有两个。"
