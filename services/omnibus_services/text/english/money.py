"""Reads amounts of money. The currency is spoken last, wherever it is written."""

import re
from decimal import Decimal
from re import Match

from omnibus_services.text.english.numbers import AMOUNT, amount
from omnibus_services.text.english.units import CURRENCIES, CURRENCY_SIGNS, SCALES, inflect
from omnibus_services.text.readings import Reading, TokenClass, after, any_of, before, parts

_CURRENCY = any_of(CURRENCIES)
_SCALE = (
    r"(?:(?i:(?:thousand|[mb]illion|trillion|lakh|crore)|[bmt]n|mm)|(?<=\d)[kmbt]|[KMBT](?!&|-[a-z]{3}))\b"
)
_SUM = rf"(?:\d{{1,3}},\d\d(?!,?\d)|{AMOUNT})"
_PREFIXED = re.compile(
    rf"(?P<first>(?P<currency>{_CURRENCY}) ?(?P<minus>[-−](?<! .))?(?P<low>{_SUM}))"
    rf"(?: ?(?P<low_scale>{_SCALE}))?"
    rf"(?:(?:(?P<dash>[-–]| [-–] (?=(?P=currency)))(?P<again>(?P=currency))?| to )"
    rf"(?P<high>{_SUM})(?: ?(?P<scale>{_SCALE})|(?(dash)(?![\d%/])|(?!))))?"
)
_SUFFIXED = re.compile(
    rf"(?P<low>{_SUM})(?: ?(?P<scale>{_SCALE}))? ?(?P<currency>{_CURRENCY})(?![A-Za-z]| ?\d)"
)
_ARTICLE_BEFORE = re.compile(r"\b[Aa]n? $")
_NAMED_AGAIN = re.compile(r" (?:dollars?|euros?|pounds?|rupees?)\b")
_RESULT_AFTER = re.compile(r" ?=")


def _scale(written: str | None) -> str | None:
    return written and SCALES.get(written.lower(), written.lower())


def _sum(written: str, currency: str, singular: bool) -> str:
    unit, subunit = CURRENCIES[currency].split(",")
    written = re.sub(r",(?=\d\d$)", ".", written)
    whole, _, cents = written.partition(".")
    if len(cents) != 2 or not subunit:
        return f"{amount(written)} {inflect(unit, singular or written == '1')}"
    spoken = []
    if whole.strip("0") or not int(cents):
        spoken.append(f"{amount(whole or '0')} {inflect(unit, singular or whole == '1')}")
    if int(cents):
        spoken.append(f"{amount(str(int(cents)))} {inflect(subunit, singular or int(cents) == 1)}")
    return " and ".join(spoken)


def _bare(written: str) -> str:
    return amount(re.sub(r",(?=\d\d$)", ".", written))


def _is_subtraction(match: Match[str]) -> bool:
    if match["dash"] not in (" - ", " – ") or match["low_scale"] or match["scale"]:
        return bool(after(match, _RESULT_AFTER))
    low, high = (Decimal(re.sub(r"[^\d.]", "", match[end])) for end in ("low", "high"))
    return low > high or bool(after(match, _RESULT_AFTER))


def _prefixed(match: Match[str]) -> list[Reading]:
    """In $5-10 million, the currency and the scale belong to both ends."""
    currency, singular = match["currency"], bool(before(match, _ARTICLE_BEFORE))
    is_named = after(match, _NAMED_AGAIN)
    name = "" if is_named else " " + inflect(CURRENCIES[currency].split(",")[0], singular)
    low_scale, scale = _scale(match["low_scale"]), _scale(match["scale"])
    low = _bare(match["low"]) if low_scale or scale or is_named else _sum(match["low"], currency, singular)
    return parts(
        match,
        first="minus " * bool(match["minus"]) + low,
        low_scale=low_scale and low_scale + name,
        dash=" minus " if _is_subtraction(match) else " to ",
        again="",
        high=match["high"] and (_bare(match["high"]) if scale else _sum(match["high"], currency, singular)),
        scale=scale and scale + name,
    )


def _suffixed(match: Match[str]) -> str:
    currency, singular = match["currency"], bool(before(match, _ARTICLE_BEFORE))
    if not match["scale"]:
        return _sum(match["low"], currency, singular)
    name = inflect(CURRENCIES[currency].split(",")[0], singular)
    return f"{_bare(match['low'])} {_scale(match['scale'])} {name}"


CLASSES = (
    TokenClass(_PREFIXED, _prefixed, f"A{CURRENCY_SIGNS}"),
    TokenClass(_SUFFIXED, _suffixed, "0"),
    TokenClass(re.compile(r"(?<![\w.])([1-9]\d)p\b"), lambda match: f"{amount(match[1])} pence", "0"),
    TokenClass(
        re.compile(rf"(?<!\$)[{CURRENCY_SIGNS}](?!\$)"),
        lambda match: inflect(CURRENCIES[match[0]].split(",")[0], match[0] == "$"),
        CURRENCY_SIGNS,
    ),
)
