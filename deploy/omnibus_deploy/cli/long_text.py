"""Speaks a text of any length as one stream."""

from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterator
from contextlib import AbstractAsyncContextManager

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TimeRemainingColumn

from omnibus import End, Frame, Text, Usage
from omnibus.marks import END_OF_SENTENCE
from omnibus.text import TextSplitter
from omnibus.word_times import shift_words

# Each passage is one request: short enough for the bar to move, and long enough to hide the round trip.
_PASSAGE_CHARACTERS = 1000


def split_passages(text: str, ssml: bool = False) -> Iterator[str]:
    splitter, passage = TextSplitter(ssml=ssml), ""
    splitter.complete = True
    splitter.add(text)
    while sentence := splitter.take():
        # A scene break at the start of a request would make no pause.
        if len(passage) > _PASSAGE_CHARACTERS and (
            any(map(str.isalnum, sentence)) or len(passage) > 2 * _PASSAGE_CHARACTERS
        ):
            yield passage
            passage = ""
        passage += sentence + END_OF_SENTENCE
    yield passage


async def speak_long_text(
    passages: list[str], speak: Callable[[str], AbstractAsyncContextManager[AsyncIterator[Frame]]]
) -> AsyncGenerator[Frame, None]:
    seconds, truncated = 0.0, False
    columns = ("Speaking", BarColumn(), TaskProgressColumn(), TimeRemainingColumn(), "left")
    with Progress(
        *columns, console=Console(stderr=True), speed_estimate_period=300, disable=len(passages) == 1
    ) as progress:
        task = progress.add_task("", total=sum(map(len, passages)))
        for passage in passages:
            async with speak(passage) as frames:
                async for frame in frames:
                    if isinstance(frame, End):
                        seconds += frame.usage.audio_seconds or 0
                        truncated |= frame.finish_reason == "length"
                    else:
                        yield shift_words(frame, seconds) if isinstance(frame, Text) else frame
            progress.advance(task, len(passage))
    yield End(finish_reason="length" if truncated else "stop", usage=Usage(audio_seconds=seconds))
