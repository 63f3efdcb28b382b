"""Reads signs. A dash, a colon, a slash and a few others are signs only next to numbers."""

import re
import unicodedata

from omnibus_services.text.european.language import Language, bind_classes
from omnibus_services.text.european.numerals import (
    NUMBER,
    ends_with,
    number,
    split_number,
    text_after,
    text_before,
)
from omnibus_services.text.readings import TokenClass, any_of
from omnibus_services.text.unit_names import SHORT_UNITS, UNIVERSAL_UNITS

_RAISED = "⁰¹²³⁴⁵⁶⁷⁸⁹"
_SAME_AS = {"<=": "≤", ">=": "≥", "!=": "≠", "==": "=", "+/-": "±", "+/−": "±", "⩽": "≤", "⩾": "≥", "->": "→"}
_NUMBER_NEXT = rf" ?[-−–+]?[€$£¥₹√(]? ?(?P<number>{NUMBER}|[½¼¾])"
_NEXT = re.compile(_NUMBER_NEXT)
_AFTER_A_TERM, _AFTER_A_NUMBER = r"(?:(?<=[\w)])|(?<=[\w)] ))", r"(?:(?<=[\d)²³])|(?<=[\d)²³] ))"
# A number may have a unit or an ordinal's ending between itself and the dash.
_UNIT = rf"{any_of(UNIVERSAL_UNITS | SHORT_UNITS)}|[€$£.ª²³]|EUR|Uhr|er?"
_PREVIOUS = re.compile(rf"(?<!\d)(?P<number>{NUMBER}|[½¼¾])(?P<unit> ?(?:{_UNIT}))? ?$")
_VARIABLE_NEXT = re.compile(r" ?[a-z(](?![^\W²³])")
_VARIABLE_BEFORE = re.compile(r"(?:(?<![^\W\d])(?<!['’])[b-df-np-z]|\)) ?$")
_CLOCK = re.compile(r"\d[:h/]\d\d ?$|\d\.\d\d? ?$")
# An equation's sign is near, with only numbers, variables and other signs between.
_TERMS = r"(?:[^\w,;:]|[\d²³]|,(?=\d)|(?<![^\W\d])[^\W\d](?![^\W\d²³]))"
_EQUATION_AFTER = re.compile(rf"{_TERMS}*?[=≈≠≤≥]")
_EQUATION_BEFORE = re.compile(rf"[=≈≠≤≥]{_TERMS}*$")
_TEMPERATURE = re.compile(r" ?[\d,.]+ ?[°℃]")


def sign_classes(language: Language) -> list[TokenClass]:
    always = [*language.signs, *_SAME_AS]
    patterns = [
        (r"(?P<base>\d+(?:[,.]\d+)?)(?:[eE](?=[-−+])|e)(?P<exponent>[-−+]?\d{1,3})(?!\w)", _scientific, "0"),
        # After a longer word, a raised number marks a footnote.
        (rf"(?<=[\w)])(?<![^\W\d]{{3}})[⁻⁺]?[{_RAISED}]+", _raised, f"⁻⁺{_RAISED}"),
        (rf"{_AFTER_A_TERM}(?:\^|\*\*)(?= ?[-−]?[\w(])(?:(?P<small>[23])(?![,.]?\d))?", _caret, "^*"),
        (rf"{_AFTER_A_NUMBER}(?:x(?! ?[-+−–])|[*·⋅])(?={_NUMBER_NEXT})", _times, "a*·⋅"),
        (r"(?<=\d)x\b(?! ?[-+−–=])", _times, "a"),
        (rf"(?!<<|>>|(?<=<)<|(?<=>)>){any_of(always)}", _sign, "".join(sign[0] for sign in always)),
        (r"[-–—]", _dash, "-–—"),
        (r"(?:(?<=\d)|(?<=\d ))[:/](?= ?\d)|(?:(?<=\d[hj.])|(?<=\d [hj]))/(?=\d)", _ratio, ":/"),
        (r"[#~](?= ?[€$£]?\d)", _before_a_number, "#~"),
    ]
    return bind_classes(language, patterns)


def _exponent(language: Language, written: str) -> str:
    size = written.lstrip("-−+")
    minus = language.signs["−"] if written.startswith(("-", "−")) else ""
    words = [language.powers[""], minus, size and number(language, size)]
    return language.powers.get(written) or " ".join(filter(None, words))


def _scientific(language: Language, match: re.Match[str]) -> str:
    ten = f"{number(language, '10')} {_exponent(language, match['exponent'])}"
    return f"{number(language, match['base'])} {language.signs['×']} {ten}"


def _raised(language: Language, match: re.Match[str]) -> str:
    return _exponent(language, unicodedata.normalize("NFKC", match[0]))


def _caret(language: Language, match: re.Match[str]) -> str:
    return _exponent(language, match["small"] or "")


def _times(language: Language, match: re.Match[str]) -> str:
    return language.signs["×"]


def _sign(language: Language, match: re.Match[str]) -> str:
    return language.signs[_SAME_AS.get(match[0], match[0])]


def _before_a_number(language: Language, match: re.Match[str]) -> str:
    return language.signs["№" if match[0] == "#" else "≈"]


def _size(written: str) -> float:
    if not written[0].isdecimal():
        return unicodedata.numeric(written)
    whole, _, decimals = split_number(written)
    return float(f"{whole}.{decimals}")


def _in_equation(match: re.Match[str]) -> bool:
    return bool(_EQUATION_AFTER.match(text_after(match)) or _EQUATION_BEFORE.search(text_before(match)))


def _dash(language: Language, match: re.Match[str]) -> str | None:
    if _is_negative(match):
        return language.signs["−"]
    before, after = text_before(match), text_after(match)
    low, high = _PREVIOUS.search(before), _NEXT.match(after)
    variable, is_spaced = _VARIABLE_BEFORE.search(before), after.startswith(" ")
    if _in_equation(match):
        has_left_side = low or variable or before.rstrip().endswith("=")
        return language.signs["−"] if has_left_side and (high or _VARIABLE_NEXT.match(after)) else None
    if not high or match[0] == "—":
        return None
    if not low:
        return language.signs["−"] if variable and is_spaced else None
    first, second = low["number"], high["number"]
    rises = _size(first) < _size(second) or (len(first), len(second), is_spaced) == (4, 2, False)
    if rises or _CLOCK.search(before) or low["unit"] in (".", "h", " h", " Uhr"):
        between, conjunction = language.between
        return conjunction if ends_with(before[: low.start()], rf"{between} [\d:h]*") else language.to
    if match[0] == "–" and is_spaced and re.fullmatch(r"(?:19|20)\d\d", first):
        return None  # After a year this dash is punctuation.
    return language.signs["−"] if is_spaced else language.score


def _is_negative(match: re.Match[str]) -> bool:
    """Return whether the dash is the sign of the number after it."""
    before, after = text_before(match), text_after(match)
    if before[-1:].isalnum() or not _NEXT.match(after):
        return False
    follows_a_number = _PREVIOUS.search(before)
    # A long dash opens speech, and a spaced one is punctuation, except before a temperature.
    if match[0] == "—" or after.startswith(" "):
        return bool(
            match[0] + after[0] not in ("— ", "– ") and not follows_a_number and _TEMPERATURE.match(after)
        )
    return not follows_a_number or before.endswith(" ")


def _ratio(language: Language, match: re.Match[str]) -> str | None:
    before, after = text_before(match), text_after(match)
    if _in_equation(match):
        return language.signs["÷"]
    if match[0] == ":":
        return None if after.startswith(" ") else language.score
    # A season such as 2023/24 has no word between its years, and nor has 24/7.
    is_pair = re.search(r"(?<!\d)(?:(?:19|20)\d\d/(?:19|20)?\d\d|24/7)(?!\d)", f"{before[-5:]}/{after[:5]}")
    if is_pair or before.endswith("."):
        return " " if is_pair else language.conjunction
    top, bottom = _PREVIOUS.search(before), _NEXT.match(after)
    is_larger = top and bottom and _size(top["number"]) > _size(bottom["number"])
    return language.over if is_larger and language.over else language.out_of
