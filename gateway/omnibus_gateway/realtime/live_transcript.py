"""Transcribes a turn while it is being spoken."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any

from rapidfuzz.distance import Levenshtein, Prefix

from omnibus import OmnibusError
from omnibus_gateway.realtime.input_buffer import InputBuffer
from omnibus_gateway.realtime.spoken_text import split_words

Segments = list[dict[str, Any]]

# Once this much audio is open, most of its text is settled, so a long turn's end takes no longer.
_WINDOW_MS = 25_000
_EDGE_MS = 2000  # A word may be cut short this near to the end of a window.
_ALIGNED_WORDS = 24
_INTERVALS_MS = {"minimal": 300, "low": 600, "medium": 1000, "high": 2000, "xhigh": 4000}


def join_segments(segments: Segments) -> str:
    return "".join(segment["text"] for segment in segments)


def join_texts(first: str, second: str) -> str:
    """Join two transcripts, with a space unless the script has none."""
    first, second = first.strip(), second.strip()
    would_merge = first and second and len(split_words(f"a{second[0]}")) == 1
    return f"{first} {second}" if would_merge else first + second


class LiveTranscript:
    """Transcribes the open audio again and again, and reports the words that have stopped changing.

    From a `delay` of medium up, two passes must agree on a word (the LocalAgreement policy). With no
    `delay`, nothing is reported, and passes run only to settle a long turn.
    """

    def __init__(
        self,
        buffer: InputBuffer,
        start_ms: int,
        transcribe: Callable[[bytes], Awaitable[Segments]],
        tasks: asyncio.TaskGroup,
        delay: str | None,
        report: Callable[[str], None],
    ) -> None:
        self.settled = ""  # This is the text of the audio before `open_ms`.
        self.open_ms = self._heard_ms = self._end_ms = start_ms
        self._buffer = buffer
        self._transcribe = transcribe
        self._tasks = tasks
        self._delay = delay
        self._report = report
        self._last_words: list[str] = []
        self._reported: list[str] = []
        self._task: asyncio.Task[None] | None = None

    @property
    def is_settling(self) -> bool:
        return self._end_ms - self.open_ms >= _WINDOW_MS

    def advance(self, end_ms: int) -> None:
        """Note that the turn lasts at least until here."""
        self._end_ms = end_ms
        if self._is_due and (not self._task or self._task.done()):
            self._task = self._tasks.create_task(self._catch_up())

    def stop(self) -> None:
        """Drop the pass that is under way. `advance` starts another."""
        if self._task:
            self._task.cancel()
            self._task = None

    def unreported(self, transcript: str) -> str:
        words = split_words(transcript)
        return "".join(words[self._count_reported(words) :])

    @property
    def _is_due(self) -> bool:
        if self._delay:
            return self._end_ms - self._heard_ms >= _INTERVALS_MS[self._delay]
        return self.is_settling and self._end_ms - self._heard_ms >= _EDGE_MS

    async def _catch_up(self) -> None:
        while self._is_due:
            is_settling, end_ms = self.is_settling, min(self._end_ms, self.open_ms + _WINDOW_MS)
            # After a failure the next pass waits for more audio. The turn's last pass reports one that lasts.
            self._heard_ms = self._end_ms
            with suppress(OmnibusError):
                segments = await self._transcribe(self._buffer.wav(self.open_ms, end_ms))
                words = split_words(join_texts(self.settled, join_segments(segments)))
                is_eager = self._delay in ("minimal", "low")
                stable = len(words) - 1 if is_eager else Prefix.similarity(words, self._last_words)
                if is_settling:
                    self._settle(segments)
                self._heard_ms, self._last_words = end_ms, words
                self._report_up_to(words, max(stable, len(split_words(self.settled))))

    def _settle(self, segments: Segments) -> None:
        """Settle the window up to its last pause, since the segment after it may go on."""
        cut_ms = _WINDOW_MS - _EDGE_MS
        if segments and 1000 * segments[-1]["end"] > cut_ms:
            before = segments[-2]["end"] if len(segments) > 1 else segments[-1]["start"] - _EDGE_MS / 1000
            cut_ms = round(500 * (before + segments[-1]["start"]))
            cut_ms, segments = (cut_ms, segments[:-1]) if cut_ms > _EDGE_MS else (_WINDOW_MS, segments)
        self.settled = join_texts(self.settled, join_segments(segments))
        self.open_ms += cut_ms

    def _report_up_to(self, words: list[str], count: int) -> None:
        if self._delay and count > (start := self._count_reported(words)):
            self._report("".join(words[start:count]))
            self._reported = words[:count]

    def _count_reported(self, words: list[str]) -> int:
        """Return how many of a pass's words have been reported. It may have added or dropped earlier ones."""
        count = len(self._reported)
        first = min(max(count - _ALIGNED_WORDS, 0), len(words))
        tail = "".join(self._reported[first:]).lower()
        return min(
            range(first, min(count + _ALIGNED_WORDS, len(words)) + 1),
            key=lambda end: (Levenshtein.distance(tail, "".join(words[first:end]).lower()), abs(end - count)),
        )
