"""Parses a model's streamed output into its answer, its reasoning and its tool calls."""

import json
import secrets
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from omnibus.errors import OmnibusError
from omnibus.protocol.frames import Text

THINK_TAG, TOOL_CALL_TAG = "<think>", "<tool_call>"


def _split_at_marker(text: str, markers: Iterable[str]) -> tuple[str, str | None, str]:
    """Split text into what precedes the first marker, that marker, and the rest.

    If no marker is complete, the marker is None and the rest is the suffix that may yet become one.
    """
    markers = list(markers)
    if found := [(index, marker) for marker in markers if (index := text.find(marker)) >= 0]:
        index, marker = min(found)
        return text[:index], marker, text[index + len(marker) :]
    starts = range(max(len(text) - max(map(len, markers), default=0), 0), len(text))
    index = next(
        (index for index in starts if any(marker.startswith(text[index:]) for marker in markers)), len(text)
    )
    return text[:index], None, text[index:]


class OutputParser:
    def __init__(
        self,
        stops: Sequence[str],
        tags: Sequence[str],
        open_tag: str | None,
        single_tool_call: bool,
        dropped_tags: Sequence[str] = (),
        parse_tool_call: Callable[[str], dict[str, Any] | None] | None = None,
    ) -> None:
        """`tags` are the opening tags to recognise, and `open_tag` is one that the prompt left open.

        The content of any tag other than reasoning or a tool call goes to `tag_contents`. The `dropped_tags`
        are removed, and their content stays in the text.
        """
        self.tag_contents: dict[str, str] = defaultdict(str)
        self.has_answered = False  # The answer has had some text besides whitespace.
        self._dropped_tags = dropped_tags
        self._parse_tool_call = parse_tool_call or _parse_json_tool_call
        self.done = False
        self.stopped = False  # A stop string ended the output.
        self._stops = stops
        self._tags = tags
        self._open_tag = open_tag
        self._single_tool_call = single_tool_call
        self._partial_stop = ""
        self._buffer = ""
        self._tool_call_parts: list[str] = []  # These are kept apart, so that they are searched only once.
        # The line breaks after a tag are not part of the text.
        self._after_tag = open_tag is not None

    def feed(self, text: str, last: bool = False, truncated: bool = False) -> Text:
        """Parse more text, and return all that is now unambiguous.

        `last` flushes the rest too, and `truncated` says that a token limit ended the output.
        """
        confirmed, stop, self._partial_stop = _split_at_marker(self._partial_stop + text, self._stops)
        self.stopped = stop is not None
        self.done = last or self.stopped
        self._buffer += confirmed + (self._partial_stop if last and not stop else "")
        frame = Text(text="")
        while self._parse_next(frame, truncated or self.stopped):
            pass
        self.has_answered |= bool(frame.text.strip())
        return frame

    def _parse_next(self, frame: Text, truncated: bool) -> bool:
        """Move the text up to the next tag into the frame, and return whether there was a tag."""
        markers = [f"</{self._open_tag[1:]}"] if self._open_tag else [*self._tags, *self._dropped_tags]
        before, tag, rest = _split_at_marker(self._buffer, markers)
        if self.done and not tag:
            before, rest = self._buffer, ""
        if self._open_tag == TOOL_CALL_TAG:
            self._tool_call_parts.append(before)
            if not tag and not (self.done and not truncated):
                self._buffer = rest
                return False
            written, self._tool_call_parts = "".join(self._tool_call_parts), []
            if call := self._parse_tool_call(written):
                frame.tool_calls = [*(frame.tool_calls or ()), call]
                if self._single_tool_call:
                    self.done, rest = True, ""
        elif self._open_tag and self._open_tag != THINK_TAG:
            self.tag_contents[self._open_tag] += before
        else:
            before = before.lstrip() if self._after_tag else before
            self._after_tag &= not before
            if self._open_tag == THINK_TAG and before:
                frame.reasoning = (frame.reasoning or "") + before
            else:
                frame.text += before
        self._buffer = rest
        if tag:
            self._open_tag = None if self._open_tag or tag in self._dropped_tags else tag
            self._after_tag = True
        return tag is not None


def tool_call(name: str, arguments: Any) -> dict[str, Any]:
    text = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
    return {
        "id": f"call_{secrets.token_hex(12)}",
        "type": "function",
        "function": {"name": name, "arguments": text},
    }


def _parse_json_tool_call(text: str) -> dict[str, Any]:
    try:
        call = json.loads(text)
    except ValueError:
        call = None
    match call:
        case {"name": str(name)}:
            return tool_call(name, call.get("arguments") or {})
    raise OmnibusError(
        "internal", "The model wrote a tool call that is not a name and arguments in JSON. Try again."
    )
