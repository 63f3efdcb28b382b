"""Writes a text's numbers and punctuation as Mistral's own demo does."""

import re

from omnibus_services.text.characters import read_sentence
from omnibus_services.text.english.speller import normalize_english
from omnibus_services.text.readings import Reading, TokenClass
from omnibus_services.text.spellers import guess_language, spell_by_language

# The model reads other numbers itself.
_MONEY_OR_MILLIONS = re.compile(
    r"[$£€¥₹]\d+(?:,\d{3})*(?:\.\d+)?(?: (?:[mb]|tr)illion\b|[kmMB]\b|bn\b)?"
    r"|(?<![\w,.])\d{1,3}(?:,\d{3}){2,5}(?:\.\d+)?\b"
)
_RULES = [
    (re.compile(pattern), replacement)
    for pattern, replacement in (
        ("[\u00ad\u180e\u200b\u200e\u200f\u2060-\u2064\ufeff\ufff9-\ufffb]", ""),
        # An aside stands between dashes, unless it is only a number.
        (r" ?\((?! ?[-+−–]?\d+(?:[.,]\d+)? ?%? ?\)) ?([^()]*[^() ]) ?\) ?", r"—\1—"),
        ("[\u2010\u2011]", "-"),
        (r"\.{4,}", "..."),
        (r"([!?])\1+", r"\1"),
        (r"[-–−]{2,}|(?<= )[-–−](?= [^\d$£€¥₹¢])", "—"),
    )
]
_ENDINGS = tuple(".!?…؟。！？")


def spell_amounts(text: str, language: str) -> list[Reading]:
    """Without a language, only money and millions are spelt out, and only in a text that may be English."""
    if language == "und" and guess_language(text) == "en":
        return read_sentence(
            text, [TokenClass(_MONEY_OR_MILLIONS, lambda match: normalize_english(match[0]))]
        )
    return spell_by_language(text, language)


def prepare_text(text: str) -> str:
    for pattern, replacement in _RULES:
        text = pattern.sub(replacement, text)
    return text if text.endswith(_ENDINGS) else f"{text}."
