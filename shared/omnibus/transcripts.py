"""Defines the request schema of the `transcriber` stage, and the formats of a transcript."""

import html
import json
import math
import re
from collections.abc import AsyncIterator, Iterator
from dataclasses import dataclass, field
from typing import Any, Literal, Self

from pydantic import Field

from omnibus.protocol.frames import End, Frame, Text
from omnibus.protocol.requests.base import MAX_PROMPT_CHARACTERS, Request

MAX_FILE_BYTES = 25 * 1024 * 1024
MEDIA_TYPES = {
    "json": "application/json",
    "text": "text/plain; charset=utf-8",
    "srt": "text/plain; charset=utf-8",
    "vtt": "text/vtt; charset=utf-8",
    "verbose_json": "application/json",
}
TIMED_FORMATS = ("srt", "vtt", "verbose_json")
# Besides the C0 and C1 controls, these are the marks that reorder text, and the byte order marks.
_CONTROL_CHARACTERS = re.compile(r"[\x00-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ufeff\ufffe\uffff]")
_SRT_ARROW = re.compile(r"(?<!-)--+>")
_SRT_MARKUP = re.compile(r"[<{\\]")  # These open <font>, {\an8} and \N.


class TranscriptionFields(Request):
    """The fields of a transcription request that HTTP and NATS share."""

    file: bytes = Field(strict=True, description="The bytes of an audio file.")
    language: str | None = Field(
        default=None,
        max_length=64,
        description="A language code, or a name in English. By default it is detected.",
    )
    prompt: str = Field(
        default="", max_length=MAX_PROMPT_CHARACTERS, description="Names and spellings to expect."
    )
    temperature: float = Field(default=0.0, ge=0, le=1)
    timestamp_granularities: list[Literal["segment", "word"]] = Field(
        default=[], description="If this is empty, audio of up to 10 s is one segment."
    )


class TranscriptionRequest(TranscriptionFields):
    """A request to the `transcriber` stage."""

    task: Literal["transcribe", "translate"] = Field(
        default="transcribe", description="`translate` gives the text in English."
    )


@dataclass
class Transcript:
    """Holds the collected frames of a transcription."""

    text: str = ""
    segments: list[dict[str, Any]] = field(default_factory=list)
    words: list[dict[str, Any]] = field(default_factory=list)
    end: End = field(default_factory=End)

    @classmethod
    async def of(cls, frames: AsyncIterator[Frame]) -> Self:
        transcript = cls()
        async for frame in frames:
            transcript.add(frame)
        return transcript

    def add(self, frame: Frame) -> None:
        if isinstance(frame, Text):
            self.text += frame.text
            self.segments += frame.segments or ()
            self.words += frame.words or ()
        elif isinstance(frame, End):
            self.end = frame

    def written_as(self, name: str, request: TranscriptionRequest) -> str:
        """Return the transcript in the format `name`, which is a key of `MEDIA_TYPES`."""
        if name == "text":
            return f"{self.text}\n"
        if name == "srt":
            cues = enumerate(self._cues(","), 1)
            return "".join(f"{number}\n{times}\n{_escape_srt(text)}\n\n" for number, (times, text) in cues)
        if name == "vtt":
            return "WEBVTT\n\n" + "".join(
                f"{times}\n{html.escape(text, False)}\n\n" for times, text in self._cues(".")
            )
        seconds = self.end.usage.audio_seconds or 0
        body: dict[str, Any] = {
            "text": self.text,
            "usage": {"type": "duration", "seconds": math.ceil(seconds)},
        }
        if name == "verbose_json":
            detected = (self.end.result or {}).get("language_name") or ""
            language = "english" if request.task == "translate" else detected
            body |= {
                "task": request.task,
                "language": language,
                "duration": seconds,
                "segments": self.segments,
            }
            body |= {"words": self.words} if "word" in request.timestamp_granularities else {}
        return json.dumps(body, ensure_ascii=False)

    def _cues(self, mark: str) -> Iterator[tuple[str, str]]:
        """Yield each cue's times and its one line of text. Players misread a cue that has no text."""
        for segment in self.segments:
            if text := " ".join(_CONTROL_CHARACTERS.sub(" ", segment["text"]).split()):
                yield f"{_timestamp(segment['start'], mark)} --> {_timestamp(segment['end'], mark)}", text


def _escape_srt(text: str) -> str:
    """SRT has no escapes, so an invisible word joiner breaks up what a player would take for markup."""
    return _SRT_MARKUP.sub("\\g<0>\u2060", _SRT_ARROW.sub("->", text))


def _timestamp(seconds: float, mark: str) -> str:
    minutes, milliseconds = divmod(round(seconds * 1000), 60_000)
    return f"{minutes // 60:02}:{minutes % 60:02}:{milliseconds // 1000:02}{mark}{milliseconds % 1000:03}"
