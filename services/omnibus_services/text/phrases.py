"""Parses a sentence into the phrases to speak, and the pauses and changes of style between them."""

import re
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from omnibus.marks import MARK, Pause, Pronunciation, Style, read_mark
from omnibus_services.text.markdown import strip_markdown

NO_TAGS = "(?!)"
# These come on top of the pause that a model makes after any sentence.
ITEM_PAUSE, PARAGRAPH_PAUSE, HEADING_PAUSE, SCENE_PAUSE = (
    Pause(seconds, is_exact=False) for seconds in (0.3, 0.6, 0.8, 1.4)
)

_HEADING = re.compile(r"#{1,6}[ \t]|[^\n]*+\n {0,3}(?:=++|-{2,}+)\s*$")
# A model runs on from a list's item or a table's row that has no punctuation at its end.
_OPEN_ITEM = re.compile(r"(?s)(?:[-*+•]\s|\d{1,3}[.)]\s|\|).*[^.!?…,;:。！？]")
_CLOSING = re.compile(r"""\s*[.,;:!?…)”»。，、；：！？]+["'’”)]*(?!\d)""")
_SCENE_BREAK = re.compile(r"(?:[-*_~•—–#] *+){3,}|[⁂#]")
# Phonemizers written in C read these as commands, or as the end of the text. ANSI colour codes match too.
_CONTROL_CHARACTERS = re.compile(r"\x1b\[[\d;]*m|[\x00-\x1f\x7f-\x9f]")
# While Markdown is stripped, a character of this private plane stands for each mark.
_FIRST_PLACEHOLDER = 0x100000
_PLACEHOLDER = re.compile("([\U00100000-\U0010ffff])")


class Tag(NamedTuple):
    """One of the model's own tags, which reaches it unchanged."""

    text: str


Phrase = list[str | Tag | Pronunciation]


@dataclass
class PhraseParser:
    tags: str = NO_TAGS
    markdown: bool = True
    marks: bool = True  # If false, the text has no marks, and its paragraphs make no pauses.
    style: Style | None = None  # If this is None, the marks of voices and rates are text.

    def parse(self, sentence: str) -> list[Phrase | Pause | Style]:
        """Parse a piece that `TextSplitter` gave."""
        parts: list[Phrase | Pause | Style] = []
        # Markdown knows a heading or a list by its start, so the marks before that are taken off first.
        while self.marks and (match := self._tag_or_mark.match(sentence)) and not match["label"]:
            if not isinstance(mark := self._read(match), Pause | Style):
                break
            parts.append(mark)
            sentence = sentence[match.end() :].lstrip(" \t")
        pauses = [pause] if self.marks and (pause := self._pause_after(sentence)) else []
        phrase: Phrase = []
        for item in self._items(sentence.strip()) if any(map(str.isalnum, sentence)) else ():
            if isinstance(item, Pause | Style):
                parts.append(item)
                continue
            if not parts or parts[-1] is not phrase:
                # In `true[rate:1]?`, the question mark belongs to the words before the mark.
                if phrase and isinstance(item, str) and (closing := _CLOSING.match(item)):
                    before = phrase.pop() if isinstance(phrase[-1], str) else ""
                    phrase.append(str(before).rstrip() + closing[0])
                    item = item[closing.end() :]
                    if not item.strip():
                        continue
                parts.append(phrase := [])
            phrase.append(item)
        return [*parts, *pauses]

    @cached_property
    def _tag_or_mark(self) -> re.Pattern[str]:
        return re.compile(f"(?P<tag>{self.tags})|{MARK.pattern}")

    def _read(self, match: re.Match[str]) -> Pause | Pronunciation | Style | None:
        mark = None if match["tag"] else read_mark(match, self.style)
        if isinstance(mark, Style):
            self.style = mark
        elif isinstance(mark, Pronunciation):
            mark = Pronunciation(self._plain(mark.written), mark.kind, _clean(mark.value))
        return mark

    def _pause_after(self, sentence: str) -> Pause | None:
        if self.markdown and _SCENE_BREAK.fullmatch(sentence.strip()):
            return SCENE_PAUSE
        if not sentence.endswith("\n\n"):
            return ITEM_PAUSE if self.markdown and _OPEN_ITEM.fullmatch(sentence) else None
        return HEADING_PAUSE if self.markdown and _HEADING.match(sentence) else PARAGRAPH_PAUSE

    def _items(self, sentence: str) -> list[str | Tag | Pronunciation | Pause | Style]:
        """Markdown is stripped around the marks, so that emphasis or a link may hold one."""
        marks: list[Pause | Pronunciation | Style] = []

        def set_aside(match: re.Match[str]) -> str:
            if not (mark := self._read(match)):
                return match[0]
            marks.append(mark)
            return chr(_FIRST_PLACEHOLDER + len(marks) - 1)

        sentence = _PLACEHOLDER.sub("", sentence)
        if self.marks:
            sentence = self._tag_or_mark.sub(set_aside, sentence)
        items: list[str | Tag | Pronunciation | Pause | Style] = []
        for index, piece in enumerate(re.split(rf"(\s*+(?:{self.tags})\s*)", sentence)):
            if index % 2:
                items.append(Tag(piece))
                continue
            for place, text in enumerate(_PLACEHOLDER.split(self._plain(piece))):
                # An entity such as `&#x100000;` gives a placeholder that stands for nothing.
                items += marks[ord(text) - _FIRST_PLACEHOLDER :][:1] if place % 2 else filter(None, [text])
        return items

    def _plain(self, text: str) -> str:
        return _clean(strip_markdown(text.replace("\0", " ")) if self.markdown else text)


def _clean(text: str) -> str:
    return " ".join(_CONTROL_CHARACTERS.sub(" ", text).split())
