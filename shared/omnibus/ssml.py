"""Translates SSML into text with marks, also while the SSML is still being written."""

import re
from dataclasses import dataclass, replace
from xml.parsers import expat

from omnibus.errors import invalid_field, quote_text
from omnibus.marks import END_OF_SENTENCE, MAX_LABEL_CHARACTERS, MAX_VALUE_CHARACTERS, Style, pause_seconds

MAX_DEPTH = 10

_STRENGTHS = {"none": 0, "x-weak": 0.1, "weak": 0.25, "medium": 0.5, "strong": 1, "x-strong": 1.5}
_RATES = {"x-slow": 0.5, "slow": 0.75, "medium": 1, "default": 1, "fast": 1.25, "x-fast": 1.5}
_UNSPOKEN = ("desc", "metadata")
# A sentence ends where the next starts, since until then it may turn out to end a paragraph.
_STARTS, _ENDS = {"p": "\n\n", "s": END_OF_SENTENCE}, {"p": "\n\n", "s": " "}
# With a root of our own, `<speak>` is optional and a DTD is a syntax error.
_ROOT_START, _ROOT_END = "<ssml>", "</ssml>"
_DECLARATION = "<?xml "


@dataclass(frozen=True)
class _Element:
    style: Style
    is_spoken: bool = True
    target: str = ""  # The element's text, with that of those inside it, is the label of a mark to this.


class SsmlReader:
    def __init__(self) -> None:
        self._parser = expat.ParserCreate()
        self._parser.StartElementHandler, self._parser.EndElementHandler = self._start, self._end
        self._parser.CharacterDataHandler = self._text
        self._open = [_Element(Style())]
        self._head: str | None = ""  # The start is held until it is known whether it is a declaration.
        self._label: list[str] = []
        self._output: list[str] = []
        self._parser.Parse(_ROOT_START)

    def translate(self, ssml: str, last: bool = False) -> str:
        """Return the text of the SSML that has been read since the last call."""
        if self._head is not None:
            ssml = (self._head + ssml).lstrip("\ufeff \t\r\n")
            if _DECLARATION.startswith(ssml) and not last:
                self._head = ssml
                return ""
            # A declaration may not stand inside a root, but any other processing instruction may.
            self._head, ssml = None, re.sub(r"\A<\?xml", "<?XM_", ssml)
        try:
            self._parser.Parse((ssml + _ROOT_END * last).encode(errors="ignore"), last)
        except expat.ExpatError as error:
            column = error.offset + 1 - len(_ROOT_START) * (error.lineno == 1)
            reason = expat.ErrorString(error.code)
            raise invalid_field(
                "input",
                f"The SSML is not valid at line {error.lineno}, column {column}: {reason}. "
                "Close every element, write & as &amp; and < as &lt;, and leave out any DOCTYPE.",
            ) from None
        text, self._output = re.sub(" +", " ", "".join(self._output)), []
        return text

    def _start(self, name: str, attributes: dict[str, str]) -> None:
        if len(self._open) > MAX_DEPTH + 1:
            raise invalid_field("input", f"SSML elements may be nested {MAX_DEPTH} deep.")
        outer = element = self._open[-1]
        if name in _UNSPOKEN:
            element = replace(outer, is_spoken=False)
        elif outer.is_spoken and not outer.target:
            element = _Element(_style(name, attributes, outer.style), target=_target(name, attributes))
            self._output += [_STARTS.get(name, ""), _change(outer.style, element.style)]
            if name == "break":
                self._output.append(f"[pause:{_break_seconds(attributes):.3f}s]")
        self._open.append(element)

    def _end(self, name: str) -> None:
        element, outer = self._open.pop(), self._open[-1]
        if not element.is_spoken or outer.target:
            return
        if element.target:
            self._output.append(_pronunciation(name, "".join(self._label), element.target))
            self._label = []
        self._output += [_ENDS.get(name, ""), _change(element.style, outer.style)]

    def _text(self, text: str) -> None:
        """The layout of XML means nothing, so a blank line in it ends no paragraph."""
        if (element := self._open[-1]).is_spoken:
            (self._label if element.target else self._output).append(re.sub(r"\s", " ", text))


def _style(name: str, attributes: dict[str, str], outer: Style) -> Style:
    if name == "voice" and (voice := attributes.get("name", "").strip()):
        if re.search(r"[\[\]\n]", voice) or len(voice) > MAX_VALUE_CHARACTERS:
            raise invalid_field("input", f"There is no voice {quote_text(voice)}. Name a listed one.")
        return replace(outer, voice=voice)
    if name == "prosody" and (rate := attributes.get("rate", "").strip()):
        return replace(outer, rate=outer.rate * _rate(rate))
    return outer


def _rate(rate: str) -> float:
    if rate in _RATES:
        return _RATES[rate]
    if not (match := re.fullmatch(r"([-+]?)(\d{1,4}(?:\.\d*)?|\.\d+)(%?)", rate)):
        raise invalid_field("input", f"A `rate` is slow, fast, 120%, +20% or 1.2, not {quote_text(rate)}.")
    return max(float(match[1] + match[2]) / (100 if match[3] else 1) + bool(match[1]), 0)


def _change(old: Style, new: Style) -> str:
    voice = f"[voice:{new.voice or ''}]" if new.voice != old.voice else ""
    return voice + (f"[rate:{new.rate:.3f}]" if new.rate != (1 if voice else old.rate) else "")


def _break_seconds(attributes: dict[str, str]) -> float:
    if "time" in attributes:
        return pause_seconds(attributes["time"])
    if (strength := attributes.get("strength", "medium")) not in _STRENGTHS:
        raise invalid_field("input", f"A `strength` is {', '.join(_STRENGTHS)}, not {quote_text(strength)}.")
    return _STRENGTHS[strength]


def _target(name: str, attributes: dict[str, str]) -> str:
    def required(attribute: str) -> str:
        if not (value := " ".join(attributes.get(attribute, "").split())):
            raise invalid_field("input", f"`<{name}>` needs the attribute `{attribute}`.")
        return value

    match name:
        case "phoneme" if attributes.get("alphabet", "ipa").lower() != "ipa":
            raise invalid_field("input", 'Write the `ph` of `<phoneme>` in IPA, with alphabet="ipa".')
        case "phoneme":
            return f"ipa:{required('ph')}"
        case "sub":
            return f"say:{required('alias')}"
        case "say-as":
            return f"as:{required('interpret-as')} {' '.join(attributes.get('format', '').split())}".strip()
    return ""


def _pronunciation(name: str, text: str, target: str) -> str:
    label = " ".join(text.replace("[", "(").replace("]", ")").split())
    target = re.sub(r"[%()\[\]]", lambda sign: f"%{ord(sign[0]):X}", target)
    if len(label) > MAX_LABEL_CHARACTERS or len(target) > MAX_VALUE_CHARACTERS:
        raise invalid_field(
            "input",
            f"`<{name}>` holds at most {MAX_LABEL_CHARACTERS} characters, and {MAX_VALUE_CHARACTERS} in its "
            "attributes. Split it.",
        )
    return f"{' ' * text[:1].isspace()}[{label or ' '}]({target}){' ' * text[-1:].isspace()}"
