"""Defines the marks in a text that say how to speak it: pauses, pronunciations, voices and rates."""

import re
from dataclasses import dataclass
from typing import Literal
from urllib.parse import unquote

from omnibus.errors import invalid_field, quote_text

MAX_PAUSE_SECONDS, MAX_TOTAL_PAUSE_SECONDS = 60, 3600
END_OF_SENTENCE = "\x1e"  # This is ASCII's record separator. Unlike a blank line, it makes no longer pause.
# With these limits a mark fits in one sentence.
MAX_LABEL_CHARACTERS, MAX_VALUE_CHARACTERS = 100, 200

_LABEL = rf"[^\[\]\n]{{1,{MAX_LABEL_CHARACTERS}}}+"
_VALUE = rf"[^\[\]\n]{{0,{MAX_VALUE_CHARACTERS}}}+"
_TARGET = rf"[^()\n]{{1,{MAX_VALUE_CHARACTERS}}}+"
_BETWEEN_SLASHES = rf"[^/\n]{{1,{MAX_VALUE_CHARACTERS}}}+"
_SCHEME = "ipa|say|as"
_UNIT = "ms|s|secs?|seconds?"
# A stage direction such as `[pause: 2 beats]` stays text.
_PAUSE = rf"pause(?=: *+[-+]?[\d.,]++ *+(?:{_UNIT})? *+\])"
MARK = re.compile(
    rf"\[(?P<kind>(?i:{_PAUSE}|voice|rate)):(?P<value>{_VALUE})\]"
    rf"|\[(?P<label>{_LABEL})\]"
    rf"\((?:/(?P<slashed>{_BETWEEN_SLASHES})/|(?P<scheme>{_SCHEME}):(?P<target>{_TARGET}))\)"
)
# This matches what may be the start of a mark, up to the end of the text.
_OPEN_MARK = re.compile(
    rf"\[(?:(?i:voice):{_VALUE}|{_LABEL}(?:\]\((?:/{_BETWEEN_SLASHES}|(?:{_SCHEME}):{_TARGET}))?)\Z"
)
_DURATION = re.compile(rf"(\d+(?:[.,]\d*)?|\.\d+) *({_UNIT})?", re.IGNORECASE)
_IPA_SYMBOL = re.compile("[\u0250-\u02ffæðŋθøœᵊᵻ]")
_VOWEL_OR_REPEAT = re.compile(r"[aeiouyAIOWY]|(.)(?=\1)")


@dataclass(frozen=True)
class Pause:
    seconds: float
    is_exact: bool = True  # If false, it follows `speed`, and counts the pauses just before it.


@dataclass(frozen=True)
class Pronunciation:
    """`value` is IPA, the words to say instead, or a kind of reading such as `digits`."""

    written: str
    kind: Literal["ipa", "say", "as"]
    value: str


@dataclass(frozen=True)
class Style:
    """The voice and the factor on `speed` that marks have set. No voice means the request's own."""

    voice: str | None = None
    rate: float = 1

    def after(self, mark: re.Match[str]) -> "Style":
        """Return the style that a voice's or a rate's mark sets. A voice starts at its normal rate."""
        value = mark["value"].strip()
        if mark["kind"].lower() == "voice":
            return Style(value or None)
        if not re.fullmatch(r"\d+\.?\d*|\.\d+", value):
            raise invalid_field("input", f"{quote_text(mark[0])} needs a number, as in [rate:1.2].")
        return Style(self.voice, float(value))


def read_mark(mark: re.Match[str], style: Style | None) -> Pause | Pronunciation | Style | None:
    """Return what a match of `MARK` means, or None if it is only text.

    `style` is the one before the mark. Without it, the marks of voices and rates are text.
    """
    if mark["scheme"]:
        return Pronunciation(mark["label"], mark["scheme"], unquote(mark["target"]))  # type: ignore[arg-type]
    if slashed := mark["slashed"]:
        return Pronunciation(mark["label"], "ipa", slashed) if _is_ipa(mark["label"], slashed) else None
    if mark["kind"].lower() == "pause":
        return Pause(pause_seconds(mark["value"]))
    return style and style.after(mark)


def _is_ipa(label: str, slashed: str) -> bool:
    """Tell IPA from a link's path. With no symbol of its own, it may only change a word's vowels: `/red/`."""
    word = label.lower()
    is_respelt = word != slashed and _VOWEL_OR_REPEAT.sub("", word) == _VOWEL_OR_REPEAT.sub("", slashed)
    return bool(_IPA_SYMBOL.search(slashed)) or (is_respelt and slashed.isalpha() and slashed.isascii())


def pause_seconds(duration: str) -> float:
    if match := _DURATION.fullmatch(duration.strip()):
        seconds = float(match[1].replace(",", ".")) / (1000 if (match[2] or "").lower() == "ms" else 1)
        if seconds <= MAX_PAUSE_SECONDS:
            return seconds
    raise invalid_field(
        "input",
        f"A pause is up to {MAX_PAUSE_SECONDS} s, written as 1.5s or 500ms, not {quote_text(duration)}.",
    )


def check_total_pause(seconds: float) -> None:
    if seconds > MAX_TOTAL_PAUSE_SECONDS:
        raise invalid_field("input", f"The pauses of a request may last {MAX_TOTAL_PAUSE_SECONDS} s in all.")


def open_mark(text: str, start: int, end: int) -> int | None:
    """Return where a mark begins that may still be open at `end`, whatever follows."""
    bracket = text.rfind("[", start, end)
    return bracket if bracket >= 0 and _OPEN_MARK.match(text, bracket, end) else None


def lasting_marks(text: str) -> str:
    """Return the marks of the voice and the rate that hold at the end of a text."""
    last = {}
    for mark in MARK.finditer(text):
        if (kind := (mark["kind"] or "").lower()) == "voice":
            last = {kind: mark[0]}
        elif kind == "rate":
            last[kind] = mark[0]
    return "".join(last.values())
