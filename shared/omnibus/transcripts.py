"""Defines the request schema of the `transcriber` stage, and the formats of a transcript."""

import json
import math
import re
from collections.abc import AsyncIterator, Iterator
from dataclasses import dataclass, field
from itertools import chain, pairwise
from typing import Any, Literal, Self

from pydantic import Field, field_validator

from omnibus.protocol.cards import Card
from omnibus.protocol.frames import End, Frame, Text
from omnibus.protocol.requests.base import MAX_PROMPT_CHARACTERS, Request
from omnibus.subtitles import SUBTITLE_FORMATS, format_subtitles

MAX_FILE_BYTES = 25 * 1024 * 1024
MAX_RECORDING_SECONDS = 2 * 3600
MEDIA_TYPES = {
    "json": "application/json",
    "text": "text/plain; charset=utf-8",
    "srt": "text/plain; charset=utf-8",
    "vtt": "text/vtt; charset=utf-8",
    "verbose_json": "application/json",
}
TIMED_FORMATS = (*SUBTITLE_FORMATS, "verbose_json")
# Between two words, this much belongs with the second: what follows a space, or else an opening mark.
_WORD_OPENING = re.compile(r"(?<=\s)(?:«\s)?\S*+\Z|[“‘(（「『《〈【]*+\Z")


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
    words: list[str] = Field(
        default=[],
        description="The words that the audio is known to say, with up to 32,000 characters in all. "
        "They are timed, and nothing is transcribed.",
    )

    @field_validator("words")
    @classmethod
    def _limit_words(cls, words: list[str]) -> list[str]:
        if sum(map(len, words)) > MAX_PROMPT_CHARACTERS:
            raise ValueError(f"The words may have {MAX_PROMPT_CHARACTERS} characters in all. Send fewer.")
        return words


@dataclass
class Transcript:
    """Holds the collected frames of a transcription."""

    text: str = ""
    segments: list[dict[str, Any]] = field(default_factory=list)
    words: list[dict[str, Any]] = field(default_factory=list)
    end: End = field(default_factory=End)
    _frames: list[Text] = field(default_factory=list, repr=False)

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
            self._frames.append(frame)
        elif isinstance(frame, End):
            self.end = frame

    def written_as(self, name: str, request: TranscriptionRequest) -> str:
        """Return the transcript in the format `name`, which is a key of `MEDIA_TYPES`."""
        if name == "text":
            return f"{self.text}\n"
        if name in SUBTITLE_FORMATS:
            return format_subtitles(chain.from_iterable(map(_subtitle_words, self._frames)), name)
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


def subtitle_granularities(card: Card | None) -> list[str]:
    """Return the times to ask a model for, to make subtitles."""
    return ["segment", "word"] if card and card.capabilities.get("word_timestamps") else ["segment"]


def _subtitle_words(frame: Text) -> Iterator[dict[str, Any]]:
    """Yield a frame's words with their punctuation. Without their times, share out each segment's."""
    if words := _punctuate(frame.words or [], frame.text):
        yield from words
        return
    for segment in frame.segments or ():
        text, start = segment["text"].strip(), segment["start"]
        for word in re.finditer(r"\S+", text):
            times = [start + (segment["end"] - start) * at / len(text) for at in word.span()]
            yield {"word": word[0], "start": times[0], "end": times[1]}


def _punctuate(words: list[dict[str, Any]], text: str) -> list[dict[str, Any]]:
    """Share all of `text` among its words, which come without their punctuation."""
    found: list[dict[str, Any]] = []
    cuts, position = [], 0
    for word in words:
        if (start := text.find(word["word"], position)) >= 0:
            opening = _WORD_OPENING.search(text[position:start])
            cuts.append(position + opening.start() if opening and found else 0)
            found.append(word)
            position = start + len(word["word"])
    return [
        word | {"word": text[first:after]} | ({"space": " " * text[first - 1].isspace()} if first else {})
        for word, (first, after) in zip(found, pairwise([*cuts, len(text)]), strict=True)
    ]
