"""Sorts what a model writes, as it writes it, into its answer, its reasoning and its tool calls."""

import json
import secrets
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from omnibus.errors import OmnibusError
from omnibus.protocol.frames import Text

THINK, CALL = "<think>", "<tool_call>"


def _split(text: str, marks: Iterable[str]) -> tuple[str, str | None, str]:
    """What is surely before any mark, the first mark if one is whole, and the rest, which may begin one."""
    marks = list(marks)
    if found := [(at, mark) for mark in marks if (at := text.find(mark)) >= 0]:
        at, mark = min(found)
        return text[:at], mark, text[at + len(mark) :]
    starts = range(max(len(text) - max(map(len, marks), default=0), 0), len(text))
    at = next((at for at in starts if any(mark.startswith(text[at:]) for mark in marks)), len(text))
    return text[:at], None, text[at:]


class OutputParser:
    def __init__(
        self,
        stops: Sequence[str],
        opens: Sequence[str],
        inside: str | None,
        one_call: bool,
        dropped: Sequence[str] = (),
        read_call: Callable[[str], dict[str, Any] | None] | None = None,
    ) -> None:
        """`opens` are the tags that mean something here, and `inside` is one that the prompt left open.

        What stands in another of them than thinking or a call is `noted`. Those in `dropped` just go.
        """
        self.noted: dict[str, str] = defaultdict(str)
        self.has_answered = False  # with any text
        self._dropped = dropped
        self._read_call = read_call or _json_call
        self.done = False
        self.stopped = False  # by one of `stops`
        self._stops = stops
        self._opens = opens
        self._inside = inside
        self._one_call = one_call
        self._before_stop = ""
        self._unsorted = ""
        self._after_tag = inside is not None  # the line breaks around a tag are no part of the text

    def read(self, written: str, last: bool = False, cut: bool = False) -> Text:
        """All that `written` settles. `last` settles the rest too, and `cut` says that a limit ended it."""
        sure, stop, self._before_stop = _split(self._before_stop + written, self._stops)
        self.stopped = stop is not None
        self.done = last or self.stopped
        self._unsorted += sure + (self._before_stop if last and not stop else "")
        frame = Text(text="")
        while self._sort(frame, cut or self.stopped):
            pass
        self.has_answered |= bool(frame.text.strip())
        return frame

    def _sort(self, frame: Text, cut: bool) -> bool:
        """Moves the next stretch into the frame, and tells whether a tag ended it."""
        marks = [f"</{self._inside[1:]}"] if self._inside else [*self._opens, *self._dropped]
        before, tag, rest = _split(self._unsorted, marks)
        if self.done and not tag:
            before, rest = self._unsorted, ""
        if self._inside == CALL:
            if not tag and not (self.done and not cut):
                return False
            if call := self._read_call(before):
                frame.tool_calls = [*(frame.tool_calls or ()), call]
                if self._one_call:
                    self.done, rest = True, ""
        elif self._inside and self._inside != THINK:
            self.noted[self._inside] += before
        else:
            before = before.lstrip() if self._after_tag else before
            self._after_tag &= not before
            if self._inside == THINK and before:
                frame.reasoning = (frame.reasoning or "") + before
            else:
                frame.text += before
        self._unsorted = rest
        if tag:
            self._inside, self._after_tag = None if self._inside or tag in self._dropped else tag, True
        return tag is not None


def tool_call(name: str, arguments: Any) -> dict[str, Any]:
    text = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
    return {
        "id": f"call_{secrets.token_hex(12)}",
        "type": "function",
        "function": {"name": name, "arguments": text},
    }


def _json_call(written: str) -> dict[str, Any]:
    try:
        call = json.loads(written)
    except ValueError:
        call = None
    match call:
        case {"name": str(name)}:
            return tool_call(name, call.get("arguments") or {})
    raise OmnibusError(
        "internal", "The model wrote a tool call that is not a name and arguments in JSON. Try again."
    )
