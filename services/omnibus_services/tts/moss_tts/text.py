"""Rewrites punctuation and spaces as each model's makers do before they prompt it."""

import re
import unicodedata
from collections.abc import Sequence
from itertools import groupby

Rules = Sequence[tuple[str, str]]  # Each regex and its replacement is applied in turn.

_CJK = "[\u3400-\u4dbf\u4e00-\u9fff\u3040-\u30ff]"
# A character for private use holds the place of each span that no rule may change.
_FIRST_PLACEHOLDER, PLACEHOLDER = 0xF0000, "[\U000f0000-\U000ffffd]"
_IN_NAME = "[A-Za-z0-9._/+:-]"
_LATIN = rf"(?:{PLACEHOLDER}|(?={_IN_NAME}*[A-Za-z])[A-Za-z0-9]{_IN_NAME}*)"
# These are URLs, e-mail addresses, handles, hashtags, and names that start with a dot.
ADDRESS = (
    r"https?://[^\s，。！？；、）】》〉」』]+"
    r"|(?<![\w.+-])[A-Za-z0-9._%+-]+@[A-Za-z0-9.-]+\.[A-Za-z]{2,}(?![\w.-])"
    r"|(?a:(?<!\w)(?:@\w{1,32}|[ur]/\w+|#[^\s#]+|\.(?=[\w.-]*[^\W_])[\w.-]+))"
)
# This is a word with a letter and a sign in it, such as a file's name or a version.
NAME = rf"(?a:(?<!\w))(?={_IN_NAME}*[A-Za-z])(?={_IN_NAME}*[./+:-])[A-Za-z0-9]{_IN_NAME}*"
_AFTER_SENTENCE = r"(^|[。！？!?；;]\s*)"
ARROWS: Rules = ((r"\s*(?:<[-=]+>?|[-=]+>|[→←↔⇒⇐⇔⟶⟵⟷⟹⟸⟺↦↤↪↩])\s*", "，"),)
_SPACES: Rules = (
    (rf"(?<={_CJK})\s+(?={_CJK}|\d)|(?<=\d)\s+(?={_CJK})", ""),
    (rf"({_CJK})(?={_LATIN})", r"\1 "),
    (rf"({_LATIN})(?={_CJK})", r"\1 "),
    (r"\s+(?=[，。！？；：、”’」』】）》,.;!?])|(?<=[（【「『《“‘，。！？；：、])\s+|^\s+|\s+$", ""),
    (r"\s+", " "),
)
_HEADINGS: Rules = ((rf"{_AFTER_SENTENCE}[【〖『「]([^】〗』」]+)[】〗』」]\s*", r"\1\2。"),) * 2
_TITLES: Rules = (
    (rf"{_AFTER_SENTENCE}《([^》]+)》(?=\s*(?:{PLACEHOLDER}|[—–―-]{{2,}}|$|[。！？!?；;，,]))", r"\1\2"),
)
_STOPS: Rules = (
    (r"\s*[—–―-]{2,}\s*|\.{3,}|…{2,}", "。"),
    (r"[。．]{2,}", "。"),
    (r"[，,]{2,}", "，"),
    (r"[!！]{2,}", "！"),
    (r"[?？]{2,}", "？"),
    (r"[!?！？]{2,}", "？！"),
)
_TURN: Rules = (
    (r"[【】《》（）『』「」\"_“”～~‘’-]", ""),
    (r"哈{2,}", "[笑]"),
    (r"(?i)\bha(?:\s*ha)+\b", "[laugh]"),
    (r"\.\.\.|[⸺―—…；：、]", "，"),
    (r"[;:]", ","),
    (r"^\s+|\s+$", ""),
    (r"([，。？！,.?!])[，。？！,.?!]+", r"\1"),
    (r"。(?=.)", "，"),
    (r"(?<=.)，$", "。"),
    (r"(?<=.),$", "."),
)
_NOTES: Rules = ((r"\n", " "), (r"\[[^\]]*\]|\{[^}]*\}", ""), (r"[【】《》（）『』「」～]", "，"))
_LAST_STOP: Rules = ((r"([，。！？,.!?;；])+", r"\1"),)
SPEAKER_TAG = r"\[S?\d+\]"


def rewrite(text: str, rules: Rules) -> str:
    for pattern, replacement in rules:
        text = re.sub(pattern, replacement, text)
    return text.strip()


def tidy(text: str, kept: str, brackets: Rules) -> str:
    """Apply the rules for spaces, `brackets`, arrows and runs of stops, outside the matches of `kept`."""
    spans: dict[int, str] = {}

    def hold(match: re.Match[str]) -> str:
        spans[code := _FIRST_PLACEHOLDER + len(spans)] = match[0]
        return chr(code)

    text = "".join(char for char in text if char.isspace() or unicodedata.category(char)[0] != "C")
    rules = (*_SPACES, *brackets, *_TITLES, *ARROWS, *_STOPS, *_SPACES)
    return rewrite(re.sub(kept, hold, text), rules).translate(spans)


def prepare_speech(text: str) -> str:
    return tidy(text, rf"{ADDRESS}|{NAME}(?<=[A-Za-z0-9])(?a:(?!\w))", _HEADINGS)


def prepare_dialogue(text: str) -> str:
    """Each turn becomes one sentence, and a speaker's consecutive turns share a tag."""
    pieces = re.split(r"\[S?(\d+)\]", text)
    turns = groupby(zip(pieces[1::2], pieces[2::2], strict=True), lambda turn: turn[0])
    return rewrite(pieces[0], _TURN) + "".join(
        f"[S{speaker}]" + "".join(rewrite(words, _TURN) for _, words in group) for speaker, group in turns
    )


def prepare_described_speech(text: str) -> str:
    return rewrite(text, (*_NOTES, ('"', ""), *_LAST_STOP))


def prepare_description(text: str) -> str:
    text = rewrite(text, (*_NOTES, ("[-_]", "，"), *_LAST_STOP))
    return text.replace(",", "，") if re.search("[\u4e00-\u9fff]", text) else text
