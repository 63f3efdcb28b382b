"""Rewrites a text so that it is read as the kind that SSML's `say-as` names."""

import re
from contextlib import suppress
from datetime import date

from babel.dates import format_skeleton

from omnibus_services.text.european.speller import LANGUAGES
from omnibus_services.text.number_words import number_words

_WHOLE_NUMBER = re.compile(r"(\d{1,3}(?:[,. ]\d{3}){1,4}|\d{1,15})")
_SIGNED_OR_DECIMAL = re.compile(r"(?=\D|\d+[.,])([-+−–]?)(\d+)([.,]\d+|)")
_ORDINAL_RULES = {"en": "spellout-ordinal", "de": "spellout-ordinal"}


def say_as(text: str, kind: str, language: str) -> str:
    """A kind that needs no help, such as `time`, or an unknown one, leaves the text to the normaliser."""
    kind, _, order = kind.lower().partition(" ")
    has_words = language in LANGUAGES or language == "en"

    def digit(match: re.Match[str]) -> str:
        return f" {number_words(int(match[0]), language) if has_words else match[0]} "

    match kind:
        case "characters" | "spell-out" | "verbatim" | "letters":
            return re.sub(r"\d", digit, "".join(f" {c.upper()} " if c.isalpha() else c for c in text))
        case "digits" | "number_digit" if number := _SIGNED_OR_DECIMAL.fullmatch(text):
            return number[1] + " ".join(number[2]) + number[3]
        case "digits" | "number_digit" | "telephone":
            groups = re.split(r"(?<=\d)[-.() /]+(?=\d)", text.replace("(", ""))
            return ", ".join(re.sub(r"\d", digit, group).strip() for group in groups)
        case "cardinal" | "number" if has_words and re.fullmatch(r"\d{1,15}", text):
            return number_words(int(text), language)
        case "ordinal" if has_words and (number := _WHOLE_NUMBER.fullmatch(text)):
            rules = _ORDINAL_RULES.get(language, "spellout-ordinal-masculine")
            return number_words(int(re.sub(r"\D", "", number[1])), language, rules)
        case "date" if sorted(order) == ["d", "m", "y"] and len(parts := re.findall(r"\d+", text)) == 3:
            with suppress(ValueError, OverflowError):
                return _date(dict(zip(order, parts, strict=True)), language if has_words else "en")
        case "expletive" | "bleep":
            return "bleep"
    return text


def _date(parts: dict[str, str], language: str) -> str:
    """A year of two digits is said as it is, since its century is unknown."""
    is_short = len(parts["y"]) <= 2
    day = date(2000 if is_short else int(parts["y"]), int(parts["m"]), int(parts["d"]))
    return f"{format_skeleton('MMMMd', day, locale=language)}, {parts['y']}" if is_short else day.isoformat()
