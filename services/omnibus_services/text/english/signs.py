"""Reads the signs that stand for a word in prose, such as & and #."""

import re

from omnibus_services.text.english.numbers import amount, count
from omnibus_services.text.english.units import CURRENCY_SIGNS
from omnibus_services.text.readings import TokenClass, word_class

_NUMBER = rf"(?= ?[-−–]?[{CURRENCY_SIGNS}]?\.?[\d¼½¾])"
# Each row has the characters that a match starts with, its pattern and its words.
_SIGNS = (
    ("#", r"(?<=\b[A-G])#", "sharp"),
    ("#", r"(?<![Nn]umber )#(?= ?\d)", "number"),
    ("#", r"#(?=\d)", ""),
    ("#", r"(?<![\w#])#(?=[A-Za-z])", "hashtag"),
    ("<", r"(?:(?<=\bI )|(?<=\b[Ww]e ))<3(?= [A-Za-z])", "love"),
    ("<", r"(?:(?<=\byou )|(?<=[Tt]hanks )|(?<=\bmuch )|(?<=! ))<3+(?=[.!]*$)", ""),
    ("№", "№", "number"),
    ("~", r"(?<=\d)~(?=\d)", "to"),
    ("~∼", f"[~∼]{_NUMBER}", "about"),
    ("&", "&&?", "and"),
    ("@", "@", "at"),
    ("%", "%", "percent"),
    ("§", "§§", "sections"),
    ("§", "§", "section"),
    ("¶", "¶", "paragraph"),
    ("©", "(?<![Cc]opyright )©", "copyright"),
    ("©®™", "[©®™]", ""),
    ("-=→⟶", "--?>|=>|[→⟶]", "to"),
    ("↑▲", f"[↑▲]{_NUMBER}", "up"),
    ("↓▼", f"[↓▼]{_NUMBER}", "down"),
    ("|", r"(?<= )\|\|(?= )", "or"),
    ("/", r"(?<=\band)/(?=or\b)", " "),
    (".", r"(?<!\S)\.NET\b", "dot net"),
    ("♯", "♯", "sharp"),
    ("♭", "♭", "flat"),
)


def _stars(match: re.Match[str]) -> str:
    filled = str(match[0].count("★"))
    return (
        f"{amount(filled)} out of {amount(str(len(match[0])))} stars"
        if "☆" in match[0]
        else count(filled, "star~")
    )


CLASSES = (
    *(word_class(pattern, words, starts) for starts, pattern, words in _SIGNS),
    TokenClass(re.compile("★[★☆]{2,9}"), _stars, "★"),
)
