"""Reads ordinals and Roman numerals."""

import re

from omnibus_services.text.european.language import (
    FEMININE_ORDINAL,
    MASCULINE_ORDINAL,
    Language,
    bind_classes,
)
from omnibus_services.text.european.numerals import (
    STOP,
    choose,
    ends_with,
    spell,
    starts_with,
    text_after,
    text_before,
)
from omnibus_services.text.readings import TokenClass

# Larger numerals are more often sizes and initials, such as XL and DC.
_ONES = ["", "I", "II", "III", "IV", "V", "VI", "VII", "VIII", "IX"]
_ROMAN = {"X" * (value // 10) + _ONES[value % 10]: value for value in range(1, 40)}
_NUMERAL = r"(?P<roman>[IVX]{1,7})"
# In "am 1. und 2. Mai" the first ordinal's article serves both, and so does the second's noun.
_EARLIER_ORDINAL = re.compile(r"(?:\d[\d.]*\.(?:,| und| oder| bis)? ?[-–/]? ?)+$")
_LATER_ORDINAL = re.compile(r"^(?:(?:,| und| oder| bis)? ?[-–/]? ?\d+\.)+")
_NAME = r"(?-i:[A-ZÀ-Ý][a-zà-ÿ]+)"


def ordinal(language: Language, value: int, before: str, noun: str) -> str:
    ruleset = choose(language.ordinals, _EARLIER_ORDINAL.sub("", before), _LATER_ORDINAL.sub("", noun))
    return spell(language, value, ruleset)


def ordinal_classes(language: Language) -> list[TokenClass]:
    endings = "|".join(language.ordinal_endings) or "(?!)"
    stop = f"(?P<stop>{STOP})?" if language.dotted_ordinals else "(?P<stop>(?!))?"
    patterns = [
        (rf"(?<!\d[.,])(?P<value>\d{{1,4}})(?P<ending>{endings})(?!\w| ?[CF]\b)", _with_ending, "0"),
        (rf"{_NUMERAL}(?P<ending>{endings})?(?![\w'’]|-[^\W\dIVX]|\.[A-Z]){stop}", _roman, "A"),
    ]
    if language.dotted_ordinals:
        patterns.append(
            (rf"(?<!\d[.,:])(?P<value>\d{{1,3}})(?!\.[\d.]|\.[-–](?! ?\d)){STOP}", _with_stop, "0")
        )
    return bind_classes(language, patterns)


def _by_ending(language: Language, match: re.Match[str], value: int) -> str:
    ending = next(key for key in language.ordinal_endings if re.fullmatch(key, match["ending"]))
    if ruleset := language.ordinal_endings[ending]:
        return spell(language, value, ruleset)
    return ordinal(language, value, text_before(match), text_after(match))


def _with_ending(language: Language, match: re.Match[str]) -> str | None:
    value, before, ending = int(match["value"]), text_before(match), match["ending"]
    # The signs of degrees and of ordinals are typed for each other.
    if ending in ("°", "º") and not ends_with(before, language.article_before):
        counts = value == 1 or ending == "º" or starts_with(text_after(match), language.noun_after)
        if value > 10 or not counts or before.endswith(("-", "−", "–")):
            return None
    return _by_ending(language, match, value) if value else None


def _with_stop(language: Language, match: re.Match[str]) -> str | None:
    """Read "3." as German does. Within a sentence the splitter has already judged it to be an ordinal."""
    value, before, after = int(match["value"]), text_before(match), text_after(match)
    if not match[0].endswith(".") and not ends_with(_EARLIER_ORDINAL.sub("", before), language.date_before):
        return None
    if not before and not starts_with(_LATER_ORDINAL.sub("", after), language.ordinal_after):
        return language.list_number.format(spell(language, value, language.ordinal_stem))
    return ordinal(language, value, before, after)


def _roman(language: Language, match: re.Match[str]) -> str | None:
    value, before, after = _ROMAN.get(match["roman"]), text_before(match), text_after(match)
    if not value:
        return None
    if match["ending"]:
        is_word = len(match["roman"]) == 1 and match["ending"] not in ("e", "ᵉ", "ème", "º", "°", "ª")
        return None if is_word and value > 1 else _by_ending(language, match, value)
    stop = "." * bool(match["stop"])
    is_queen = ends_with(before, language.queens)
    if (is_queen or ends_with(before, language.kings)) and not (
        len(match[0]) == 2 and stop and starts_with(after, _NAME)
    ):
        return _regnal(language, value, before, is_queen)
    if ends_with(before, language.label_before):
        return spell(language, value) + stop
    # One letter may be just that, and among capitals "VI" may be a word.
    if len(match["roman"]) == 1 or ends_with(before, "(?-i:[A-Z]{2,})") or starts_with(after, "[A-Z]{2,}"):
        return None
    if stop or ends_with(before, language.article_before):
        return ordinal(language, value, before, after)
    return spell(language, value)


def _regnal(language: Language, value: int, before: str, is_queen: bool) -> str:
    if value > language.regnal_ordinals:
        return spell(language, value)
    for words, templates in language.regnal_templates.items():
        if ends_with(before, rf"{words}(?: ?{_NAME}){{1,3}}"):
            return templates[is_queen].format(spell(language, value, language.ordinal_stem).capitalize())
    return spell(language, value, FEMININE_ORDINAL if is_queen else MASCULINE_ORDINAL)
