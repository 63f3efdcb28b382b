"""Reads Roman numerals: Henry the Eighth, Chapter four, and an IV drip."""

import re
import unicodedata
from re import Match

from omnibus_services.text.english.numbers import cardinal, ordinal, year
from omnibus_services.text.readings import TokenClass, after, before

_VALUES = {"I": 1, "V": 5, "X": 10, "L": 50, "C": 100, "D": 500, "M": 1000}
_SMALL = "X{0,3}(?:IX|IV|V?I{0,3})"
_NUMERAL = r"(?=[IVXLCDM])M{0,3}(?:C[MD]|D?C{0,3})(?:X[CL]|L?X{0,3})(?:IX|IV|V?I{0,3})"
_RULERS = (
    "Albert|Alexander|Alfonso|Benedict|Boniface|Carlos|Catherine|Charles|Christian|Clement|Constantine|Darius"
    "|David|Edward|Elizabeth|Felipe|Ferdinand|Francis|Frederick|George|Gregory|Gustav|Harald|Henry|Innocent"
    "|Isabella|Ivan|James|John|Joseph|Leo|Leopold|Louis|Ludwig|Mary|Mehmed|Napoleon|Nicholas|Otto|Paul|Peter"
    "|Philip|Pius|Ptolemy|Ramesses|Ramses|Richard|Robert|Thomas|Urban|Wilhelm|William"
)
_TITLE = r"(?i:king|queen|pope|emperor|empress|tsar|czar|kaiser|sultan|pharaoh|prince|duke)"
_TITLED_BEFORE = re.compile(rf"\b{_TITLE} (?:[A-Z]\w+ ){{1,2}}$")
_RULER_BEFORE = re.compile(rf"\b(?i:{_RULERS}) (?P<surname>(?:[A-Z](?:[a-z]+|\.) ){{1,2}})?$")
_SUBJECT_BEFORE = re.compile(r"(?:^|\b(?:and|that|when|under|after|before|of|by) )\w+ $")
_NUMBERED = (
    "chapter|part|book|volume|vol\\.|act|scene|section|article|title|appendix|annex|schedule|phase|stage|type"
    "|class|grade|level|tier|division|category|episode|canto|psalm|table|figure|mark|factor|world war"
    "|super bowl|vatican|apollo|saturn"
)
_NUMBERED_BEFORE = re.compile(
    rf"\b(?P<word>(?i:{_NUMBERED}))(?i:s)? (?:[IVX]+(?:,? and |,? or | to |, |[-–]))*$"
)
_NAME_BEFORE = re.compile(r"\b(?!(?:An|The|Start|Give|Use|No)\b)[A-Z][A-Za-z]+ $")
_MEDICAL_AFTER = re.compile(
    r"(?i)[ -](?:drip|fluid|line|bag|pole|therapy|infusion"
    r"|injection|antibiotic|drug|medication|access|dose|push)"
)
_DEFINITE_BEFORE = re.compile(r"\b(?:the|this|that) \w+ $")
_SURNAME_AFTER = re.compile(r"\. [A-Z]")
_NO_VERB_AFTER = re.compile(r"$|[.,;:!?)]|['’]s| (?:of|and|in|to|is|has|ruled|reigned|died)\b")
_PRONOUN_AFTER = re.compile(
    r"['’](?:m|ve|ll|d)\b| (?:am|have|think|thought|know|like|love|read|wrote|want|need)\b"
)


def _value(numeral: str) -> int:
    values = [_VALUES[letter] for letter in numeral.upper()]
    return sum(
        -value if value < following else value
        for value, following in zip(values, [*values[1:], 0], strict=True)
    )


def _is_regnal(match: Match[str]) -> bool:
    numeral = match[0]
    if before(match, _TITLED_BEFORE):
        return not after(match, _PRONOUN_AFTER)
    if not (ruler := before(match, _RULER_BEFORE)) or not ruler[0][0].isupper():
        return False
    if len(numeral) > 1:
        return True
    # A single letter may be an initial, as in John V. Smith, or the pronoun.
    if ruler["surname"] or after(match, _SURNAME_AFTER):
        return False
    return numeral != "I" or bool(
        after(match, _NO_VERB_AFTER) or (before(match, _SUBJECT_BEFORE) and not after(match, _PRONOUN_AFTER))
    )


def _is_one(match: Match[str], word: str) -> bool:
    """Tell "Part I covers" and "type I diabetes" from "the part I like"."""
    if after(match, _PRONOUN_AFTER):
        return False
    is_medical = word in ("type", "stage", "phase") and not before(match, _DEFINITE_BEFORE)
    return bool(after(match, _NO_VERB_AFTER)) or (word[0].isupper() and word != "Mark") or is_medical


def _numeral(match: Match[str]) -> str | None:
    numeral, value = match[0], _value(match[0])
    is_small = not set(numeral) - set("IVX")
    if is_small and _is_regnal(match):
        return f"the {ordinal(value).title()}"
    if numbered := before(match, _NUMBERED_BEFORE):
        if numeral == "IV" and numbered[0].endswith(", ") and after(match, _MEDICAL_AFTER):
            return "I.V."
        if numeral == "I":
            return "one" if _is_one(match, numbered["word"]) else None
        # Appendix C and type D are letters.
        if is_small or (len(numeral) > 1 and numeral not in ("CD", "DC", "MD", "MC", "MIX")):
            return cardinal(value)
    if numeral == "IV":
        return "four" if before(match, _NAME_BEFORE) and not after(match, _MEDICAL_AFTER) else "I.V."
    if len(numeral) >= 5 and numeral[0] == "M":
        return year(value)
    if numeral in ("XX", "XXX"):
        return " ".join(numeral)
    return cardinal(value) if is_small and len(numeral) > 1 else None


def _sign(match: Match[str]) -> str:
    value = int(unicodedata.numeric(match[0]))
    return f"the {ordinal(value).title()}" if before(match, _RULER_BEFORE) else cardinal(value)


CLASSES = (
    TokenClass(
        re.compile(rf"(?<![\w&/])(?<!\b[A-Z]\.){_NUMERAL}(?<=[A-Z])(?![\w&/]|-[a-z\d]|\.[A-Z])"),
        _numeral,
        "A",
    ),
    TokenClass(
        re.compile(r"WW(I{1,3}|[123])\b"),
        lambda match: f"World War {cardinal(int(match[1]) if match[1].isdigit() else len(match[1]))}",
        "A",
    ),
    # Small numerals number a list's items and a preface's pages.
    TokenClass(
        re.compile(
            rf"(?<![\w.])(?:(?=[ivx]{{2}})(?!xx+\b|(?:vi|xi)\b(?!\))){_SMALL.lower()}(?!\w)"
            rf"|(?<=\()i(?=\) )(?<!\w\(i))"
        ),
        lambda match: cardinal(_value(match[0])),
        "a",
    ),
    TokenClass(re.compile("[Ⅰ-Ⅻⅰ-ⅻ]"), _sign, "Aa"),
)
