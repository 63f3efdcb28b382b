"""Reads what is the same in every language: look-alike characters, emoji and citation marks."""

import re
import unicodedata
from collections.abc import Sequence

import regex

from omnibus_services.text.readings import Reading, TokenClass, after, before, classify, pad_readings

# These are ligatures, full-width letters and digits, and the bold or italic ones of social media.
_STYLED = [
    *range(0xFB00, 0xFB07),
    *range(0xFF10, 0xFF1A),
    *range(0xFF21, 0xFF3B),
    *range(0xFF41, 0xFF5B),
    0x210E,
    *range(0x1D400, 0x1D800),
]
_PLAIN = {
    chr(code): plain for code in _STYLED if (plain := unicodedata.normalize("NFKC", chr(code))) != chr(code)
}
_PLAIN |= {"\u02bc": "'", "\u2010": "-", "\u2011": "-", "\u2012": "–", "\u2126": "Ω", "\u212a": "K"}
_PLAIN |= {"－": "-", "﹣": "-", "＋": "+", "＝": "=", "％": "%"}
_PLAIN |= {"➕": "+", "➖": "−", "✖": "×", "➗": "÷", "‼": "!", "⁉": "?"}
_PLAIN |= dict.fromkeys("\u00ad\u2060\ufeff\ufe0e\ufe0f\u20e3", "")
# Classes see only the replacements that keep every character's place.
_SAME_LENGTH = str.maketrans({written: plain for written, plain in _PLAIN.items() if len(plain) == 1})
_LOOK_ALIKE = re.compile(f"[{''.join(_PLAIN)}]|(?<=[!-~])´(?=[a-z])")

# Unicode counts a few signs of ordinary text as pictographs.
_PICTURE = r"(?:[©®™↔♀♂♠♣♥♦]\ufe0f|(?![©®™↔♀♂♠♣♥♦])[\p{Extended_Pictographic}\p{Emoji_Presentation}])"
_EMOJI = regex.compile(rf"{_PICTURE}(?: ?{_PICTURE}|[\u200d\ufe0e\ufe0f♀♂\U000e0020-\U000e007f])*+")

_MARK = (
    r"\[\^?[1-9]\d{0,2}(?:(?:, ?|[-–])[1-9]\d{0,2}){0,9}\]"
    r"|\[citation needed\]|【\d[\d:]{0,7}(?:†[^】]{0,60})?】"
)
_CITATIONS = re.compile(rf"(?:{_MARK})(?:,? ?(?:{_MARK})){{0,19}}")
# After these, brackets hold an index, a list, or a reference that the sentence needs.
_BEFORE_A_VALUE = re.compile(
    r"(?:[=+*/<>∈(\[]|\b(?i:in|see|by|of|to|from|is|are|be|as|and|or|the|like|gives?|gets?|returns?|prints?"
    r"|list|array|vector|range|interval|ref\.?|reference|siehe|voir|dans|véase|en"
    r"|press(?:es|ed|ing)?|hit|tap|click|dial|enter|type|select|choose|pick|say|reply|option|choice|key|button"
    r"|number|item|step|line|index|sie|taste|oder|sur|tapez|touche|ou|pulse|presione|marque|opción)) ?$"
    r"|: $|(?:\b(?:[A-Za-z]|arr|args|argv|nums|items|row)|_[A-Za-z]+|\])$"
)
_OPERATOR = re.compile(r" ?[=+*<>]")
# One number between two words may be part of the sentence, but seldom after a plural or a participle.
_BETWEEN_WORDS = re.compile(r"(?:(?<=[^\W\d] )(?<!s )(?<!ed )|(?<=, )(?=\S+ (?:for|to) ))\[\d+\] \w")


def _unspoken(match: re.Match[str]) -> list[Reading]:
    """Drop the match with one of the spaces around it, and keep the words on both sides apart."""
    text, (start, end) = match.string, match.span()
    previous, following = text[start - 1 : start], text[end : end + 1]
    if previous == " " and not following.isalnum():
        return [Reading(start - 1, end, "")]
    return [
        Reading(
            start, end, " " * (previous.isascii() and previous != " " and start > 0 and following.isalnum())
        )
    ]


def _citation(match: re.Match[str]) -> list[Reading] | None:
    is_value = (
        before(match, _BEFORE_A_VALUE)
        or after(match, _OPERATOR)
        or _BETWEEN_WORDS.match(match.string, match.start())
    )
    return None if is_value and not re.search(r"[\^【a-z]", match[0]) else _unspoken(match)


_CLASSES = (TokenClass(_CITATIONS, _citation, "[【"),)
_EMOJI_CLASS = TokenClass(_EMOJI, _unspoken)


def read_sentence(text: str, classes: Sequence[TokenClass] = ()) -> list[Reading]:
    """Classify a sentence with the classes of every language, and then those of its own."""
    if text.isascii():
        return pad_readings(text, classify(text, (*_CLASSES, *classes)))
    plain = text.translate(_SAME_LENGTH)
    readings = pad_readings(plain, classify(plain, (_EMOJI_CLASS, *_CLASSES, *classes)))
    read = {place for start, end, _ in readings for place in range(start, end)}
    look_alikes = (match for match in _LOOK_ALIKE.finditer(text) if match.start() not in read)
    return sorted([*readings, *(Reading(*match.span(), _PLAIN.get(match[0], "'")) for match in look_alikes)])
