"""Reads phone numbers, PINs and other codes digit by digit."""

import re
from re import Match

from omnibus_services.text.english.numbers import COUNTED_NOUN, digits
from omnibus_services.text.english.units import UNIT_FOLLOWS
from omnibus_services.text.readings import Reading, TokenClass, after, before, word_class

_END = r"(?!\w|[.,:/]\d)"
_GROUPS = r"\d++(?:[ -]\d{2,}+){0,5}"
# A number after one of these may still count something: "call 100 people", "the code is 500 lines long".
_BEFORE_A_LIKELY_CODE = re.compile(
    r"\b(?i:(?:call(?:s|ed|ing)?|dial(?:s|l?ed|l?ing)?|text|ring)(?: (?:us|me) (?:at|on))?|text \w+ to"
    r"|(?:code|password) (?:is|was)):? $"
)
_CODE_IS = re.compile(r"\b(?i:code|password|pin|otp)(?: (?:for|to|from)(?: [\w'’]+){1,4})?(?: is| was|:):? $")
_SIZE_OF_CODE = re.compile(r" (?:lines|bytes|characters|words|pages|years|times)\b")
_BEFORE_A_CALL = re.compile(r"\b(?i:call|dial)\w* $")
_BEFORE_A_CODE = re.compile(
    r"\b(?:(?i:(?:card|account|number) (?:ending|ends)(?: in| with)?|(?:code|password):?)"
    r"|(?:(?i:(?:pass|post|zip|bar)code|pin|zip|phone|tel|fax|(?:mobile|cell)(?=:)|extension|ext|isbn)|OTP|ID|CVV|SSN"
    r"|(?i:(?:account|order|tracking|serial|reference|confirmation|card|policy|ticket|case|invoice|booking"
    r"|routing|phone|emergency|pin|id|my|your|our) (?:number|no)))\.?(?: (?:is|was|to))?:?) #?$"
)
_AFTER_A_CODE = re.compile(r" (?:is|as) your (?:\w+ ){0,2}(?:code|PIN|OTP|passcode)\b")
_AFTER_911 = re.compile(r" (?:calls?|operators?|dispatch\w*)\b")
_BEFORE_A_RANGE = re.compile(r"\b(?i:from|between|about|around|pages|pp\.|range(?: of| is)?|lines|years) $")
_NOT_A_CODE = re.compile(
    r"[%+]| (?:percent|or (?:more|so|fewer)|of|(?:the|an?) (?:\w+ )?year|million|billion|thousand)\b"
)
_STATES = (
    "A[KLRZ]|C[AOT]|D[CE]|FL|GA|HI|I[ADLN]|K[SY]|LA|M[ADEINOST]|N[CDEHJMVY]|O[HKR]|P[AR]|RI|S[CD]|T[NX]|UT"
    "|V[AT]|W[AIVY]"
)
_BEFORE_A_LONG_CODE = re.compile(
    rf"\b(?:(?i:account|order|reference|ref|ticket|invoice|case|booking|serial|ending in)"
    rf"|{_STATES}|D\.C)[.:,]? $"
)


def _in_groups(match: Match[str]) -> list[Reading]:
    """Read each group of digits by itself, with a pause between two."""
    readings: list[Reading] = []
    for group in re.compile(r"(\+?)\(?(\d+)\)?([-–. ]?)").finditer(match.string, *match.span()):
        pause = ", " if group.end() < match.end() else ""
        readings.append(Reading(*group.span(), "plus " * len(group[1]) + digits(group[2]) + pause))
    return readings


def _is_a_quantity(match: Match[str], nouns: re.Pattern[str] = COUNTED_NOUN) -> bool:
    return bool(after(match, UNIT_FOLLOWS) or after(match, nouns) or after(match, _NOT_A_CODE))


def _long_enough(match: Match[str]) -> list[Reading] | None:
    is_round = re.fullmatch(r"\+\d{1,3}(?: \d{3})* 000|\d+0(?:[- ]\d+0)+", match[0])
    return _in_groups(match) if sum(map(str.isdigit, match[0])) >= 8 and not is_round else None


def _named_code(match: Match[str]) -> list[Reading] | None:
    is_long = len(match[0]) >= 5
    is_sure = (
        before(match, _BEFORE_A_CODE)
        or after(match, _AFTER_A_CODE)
        or (match[0] == "911" and (after(match, _AFTER_911) or before(match, _BEFORE_A_CALL)))
        or (len(match[0]) >= 4 and before(match, _CODE_IS) and not _is_a_quantity(match, _SIZE_OF_CODE))
        or (is_long and match.string[match.start() - 1] == "#")
    )
    is_likely = before(match, _BEFORE_A_LIKELY_CODE) or (is_long and before(match, _BEFORE_A_LONG_CODE))
    return _in_groups(match) if is_sure or (is_likely and not _is_a_quantity(match)) else None


def _local_phone(match: Match[str]) -> list[Reading] | None:
    """Three digits and four may be a range, which is likely if an end is round or something is counted."""
    low, high = match.groups()
    is_round = low[-1] == "0" or high.endswith("00") or int(high) % int(low) == 0
    is_range = high[0] != "0" and (is_round or _is_a_quantity(match) or before(match, _BEFORE_A_RANGE))
    return None if is_range else _in_groups(match)


def spell(written: str) -> str:
    return " ".join([digits(each) if each.isdecimal() else each.upper() for each in written])


def _identifier(match: Match[str]) -> str | None:
    """A run of letters and digits is spelt if it switches often between them, or has a long number."""
    numbers = re.findall(r"\d+", match[0])
    switches = len(numbers) + len(re.findall(r"[A-Za-z]+", match[0])) - 1
    is_formula = re.fullmatch(r"C\d+H\d+\w*", match[0])
    is_code = switches >= 3 or (
        switches and max(map(len, numbers)) >= 5 and (switches > 1 or match[0][0].isalpha())
    )
    return spell(match[0]) if is_code and not is_formula else None


CLASSES = (
    TokenClass(
        re.compile(rf"(?<!\d)\+\d++(?:[-. ]?\(\d{{1,4}}\) ?\d*+|[-. ]\d++){{0,6}}{_END}"), _long_enough, "+"
    ),
    TokenClass(
        re.compile(rf"(?:1[-. ])?(?:\(\d{{3}}\) ?|\d{{3}}[-. ])\d{{3}}[-. ]\d{{4}}{_END}"), _in_groups, "0("
    ),
    # These are a number with a trunk prefix, a card's number, and a code with hyphens.
    TokenClass(
        re.compile(
            rf"(?:(?:\(0\d{{1,4}}\)|0\d{{1,4}})(?:[ -]\d{{2,8}}){{1,4}}|(?!19|20)\d{{4}}(?: \d{{4}}){{3}}"
            rf"|(?<!\d-)\d{{1,6}}(?:-\d{{1,9}}){{2,5}}(?<!-\d\d-\d\d)(?!-)|\d{{5}}-\d{{4}}){_END}"
        ),
        _long_enough,
        "0(",
    ),
    TokenClass(re.compile(rf"(?=\d{{3}}|\d\d-\d){_GROUPS}{_END}"), _named_code, "0"),
    TokenClass(re.compile(rf"([2-9]\d\d)-(\d{{4}}){_END}"), _local_phone, "0"),
    TokenClass(
        re.compile(r"(?<![A-Za-z\d])(?:[A-Z\d]{6,64}|[a-f\d]{7,64})(?![A-Za-z\d]|:\d)"), _identifier, "0Aa"
    ),
    TokenClass(re.compile(r"0x[\dA-Fa-f]{1,16}\b"), lambda match: spell(match[0]), "0"),
    TokenClass(
        re.compile(r"#((?=\d*[A-Fa-f])[\dA-Fa-f]{6})\b"), lambda match: f"hash {spell(match[1])}", "#"
    ),
    word_class(r"401\(?k\b\)?", "four oh one K", "0"),
)
