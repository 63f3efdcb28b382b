"""Writes timed words as SRT or WebVTT subtitles."""

import html
import math
import re
import unicodedata
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any

SUBTITLE_FORMATS = ("srt", "vtt")
MAX_LINE_COLUMNS = 42  # A wide character, as in Chinese, takes two.
MAX_CUE_MS = 7000
LONG_PAUSE_MS = 1500  # No cue stays up through a pause of this length.
_PARAGRAPH_PAUSE_MS = 700  # Nor through one of this length before a capital, as after a heading.
_SHORT_CUE_MS = 1000

# Besides the C0 and C1 controls, these are the marks that reorder text, and the byte order marks.
_CONTROL_CHARACTERS = re.compile(r"[\x00-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ufeff\ufffe\uffff]")
_SRT_ARROW = re.compile(r"(?<!-)--+>")
_SRT_MARKUP = re.compile(r"[<{\\]")  # These open <font>, {\an8} and \N.
_UNSPACED = re.compile("[\u3001-\u30ff\u3400-\u9fff\uf900-\ufaff\uff01-\uff9f\U00020000-\U0003ffff]")
_SENTENCE_MARKS = tuple(".!?…。！？។៕။።፧।॥؟۔։")
_CLAUSE_MARKS = tuple(",;:—–，、；：،؛")
_CLOSING_MARKS = "\"'”’“»«)]」』）*_ "
_ABBREVIATION = re.compile(r"\W?(?:Mr|Mrs|Ms|Dr|Prof|St|Mt|Sr|Sra|vs|[A-HJ-Z]|(?:\w\.)+\w)\.")


@dataclass
class _Word:
    text: str
    start: int  # ms
    end: int
    space: str  # This stands between the word and the one before it.


def format_subtitles(words: Iterable[Mapping[str, Any]], subtitle_format: str) -> str:
    """Return the text of an `srt` or a `vtt` file. This blocks, for a time in proportion to the words.

    Each word has `word`, with its punctuation, and `start` and `end` in seconds. Spaces go between words,
    but not within Chinese or Japanese. A caller that knows better gives `space`, the text before the word.
    """
    cues = [cue for passage in _split_at_pauses(_read_words(words)) for cue in _split_cues(passage)]
    if subtitle_format == "srt":
        return "".join(
            f"{number}\n{_format_times(cue, ',')}\n{_escape_srt(_wrap(cue))}\n\n"
            for number, cue in enumerate(cues, 1)
        )
    return "WEBVTT\n\n" + "".join(
        f"{_format_times(cue, '.')}\n{html.escape(_wrap(cue), False)}\n\n" for cue in cues
    )


def _read_words(entries: Iterable[Mapping[str, Any]]) -> list[_Word]:
    """Return words that each fit a line and a cue, last at least 1 ms, and do not overlap."""
    words: list[_Word] = []
    for entry in entries:
        text = " ".join(_CONTROL_CHARACTERS.sub(" ", entry["word"]).split())
        unspaced = words and _UNSPACED.search(words[-1].text) and _UNSPACED.search(text)
        space, seconds = entry.get("space", "" if unspaced else " "), entry["end"] - entry["start"]
        for first, after in _split_long_word(text):
            start, end = (round(1000 * (entry["start"] + seconds * at / len(text))) for at in (first, after))
            start = max(start, words[-1].start + 1 if words else 0)
            if words:
                words[-1].end = min(words[-1].end, start)
            end = min(max(end, start + 1), start + MAX_CUE_MS)
            words.append(_Word(text[first:after].rstrip(), start, end, space))
            space = " " if text[after - 1] == " " else ""
    return words


def _split_long_word(text: str) -> Iterator[tuple[int, int]]:
    """Yield the bounds of pieces that fit a line. Cut after a space if possible, and not before an accent."""
    first = 0
    while first < len(text):
        widths = accumulate(map(_columns, text[first : first + MAX_LINE_COLUMNS]))
        after = first + sum(width <= MAX_LINE_COLUMNS for width in widths)
        if after < len(text):
            cuts = [at for at in range(after, first, -1) if unicodedata.category(text[at])[0] != "M"]
            after = text.rfind(" ", first, after + 1) + 1 or next(iter(cuts), after)
        yield first, after
        first = after


def _columns(text: str) -> int:
    return sum(2 if unicodedata.east_asian_width(character) in "WF" else 1 for character in text)


def _split_at_pauses(words: list[_Word]) -> Iterator[list[_Word]]:
    cuts = [
        at
        for at, (before, after) in enumerate(pairwise(words), 1)
        if after.start - before.end >= (_PARAGRAPH_PAUSE_MS if after.text[0].isupper() else LONG_PAUSE_MS)
    ]
    return (words[first:after] for first, after in pairwise([0, *cuts, len(words)]) if words)


def _cut_cost(before: _Word, after: _Word) -> float:
    """Rate a cut between two words, from 0 at a sentence's end to 12 after a title such as `Dr.`"""
    ending = before.text.rstrip(_CLOSING_MARKS)
    if _ABBREVIATION.fullmatch(ending):
        cost = 12
    elif ending.endswith(_SENTENCE_MARKS):
        cost = 2 if after.text[0].islower() else 0
    elif ending.endswith(_CLAUSE_MARKS) or after.text[0] in "(—–":
        cost = 2
    else:
        # In most languages, a short word is an article or a preposition, which belongs with the next word.
        cost = 8 if len(ending) <= 3 else 7
    # A pause of 0.75 s counts as a comma does, since a transcript may lack one.
    return cost * (1 - min(after.start - before.end, 750) / 1000)


def _line_edges(words: list[_Word]) -> tuple[list[int], list[int]]:
    """Return the columns at which each word would start and end, if all stood on one line."""
    rights = list(accumulate(len(word.space) + _columns(word.text) for word in words))
    return [right - _columns(word.text) for word, right in zip(words, rights, strict=True)], rights


def _split_cues(words: list[_Word]) -> list[list[_Word]]:
    """Find the cheapest cuts by dynamic programming, as a typesetter breaks a paragraph into lines."""
    lefts, rights = _line_edges(words)
    cut_costs = [0, *(_cut_cost(*pair) for pair in pairwise(words)), 0]
    totals, firsts = [0.0] + [math.inf] * len(words), [0] * (len(words) + 1)
    for first, opening in enumerate(words):
        line_first = first
        for last in range(first, len(words)):
            if line_first == first and rights[last] - lefts[first] > MAX_LINE_COLUMNS:
                line_first = last
            duration = words[last].end - opening.start
            if rights[last] - lefts[line_first] > MAX_LINE_COLUMNS or duration > MAX_CUE_MS:
                break
            columns = rights[last] - lefts[first]
            # The square favours cues of even length. A cue that flashes by, or an orphan, costs extra.
            cost = 0.5 + cut_costs[last + 1] + (columns / MAX_LINE_COLUMNS) ** 2
            cost += 4 * max(1 - duration / _SHORT_CUE_MS, 0)
            if (first == last or columns < 10) and (cut_costs[first] or cut_costs[last + 1]):
                cost += 7
            if totals[first] + cost < totals[last + 1]:
                totals[last + 1], firsts[last + 1] = totals[first] + cost, first
    cuts = [len(words)]
    while cuts[-1]:
        cuts.append(firsts[cuts[-1]])
    return [words[first:after] for first, after in pairwise(reversed(cuts))]


def _wrap(cue: list[_Word]) -> str:
    """Return a cue's text, on two lines of about equal length if it does not fit on one."""
    lefts, rights = _line_edges(cue)

    def cost(at: int) -> tuple[bool, float]:
        upper, lower = rights[at - 1] - lefts[0], rights[-1] - lefts[at]
        orphan = at in (1, len(cue) - 1)
        total = _cut_cost(cue[at - 1], cue[at]) + ((upper - lower) / 11) ** 2 + 5 * orphan
        return max(upper, lower) > MAX_LINE_COLUMNS, total

    at = min(range(1, len(cue)), key=cost) if rights[-1] - lefts[0] > MAX_LINE_COLUMNS else len(cue)
    lines = ("".join(word.space + word.text for word in line).strip() for line in (cue[:at], cue[at:]))
    return "\n".join(filter(None, lines))


def _escape_srt(text: str) -> str:
    """SRT has no escapes, so an invisible word joiner breaks up what a player would take for markup."""
    return _SRT_MARKUP.sub("\\g<0>\u2060", _SRT_ARROW.sub("->", text))


def _format_times(cue: list[_Word], mark: str) -> str:
    return " --> ".join(
        f"{ms // 3_600_000:02}:{ms // 60_000 % 60:02}:{ms // 1000 % 60:02}{mark}{ms % 1000:03}"
        for ms in (cue[0].start, cue[-1].end)
    )
