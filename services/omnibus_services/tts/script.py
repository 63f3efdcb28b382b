"""Gives a job its request's text. The job yields a `Wait` while more text is on its way."""

from collections.abc import Generator, Sequence
from dataclasses import dataclass
from typing import Any

from omnibus.marks import Pause, Style
from omnibus.protocol.frames import Frame
from omnibus_services.runtime.jobs import YIELD_SLOT, Wait
from omnibus_services.text.forced_aligner import SpokenSegment
from omnibus_services.text.stream import TextStream
from omnibus_services.text.styles import pause_frames
from omnibus_services.text.words import Word, spoken_text


@dataclass(frozen=True)
class Run:
    """Describes the job that reads a script. It speaks in one style, and a change of style ends it."""

    style: Style = Style()  # noqa: RUF009
    sample_rate: int = 0  # Without this, as in a warm-up, pauses are left out.
    speed: float = 1
    own_speed: float = 1  # The model applies this factor of `speed` itself.
    marks_segments: bool = False  # If true, a `SpokenSegment` follows each segment's audio.


class Script(TextStream):
    words: Sequence[Word] = ()  # These are the words of the latest sentence or segment.
    previous = ""  # A job keeps its latest text here, for the tags that hold into the next job.
    # These describe the current job, and are set as it reads.
    first_sentence = ""
    opens_with_pause = False
    has_more = False
    _run = Run()

    def start_run(self, run: Run) -> None:
        self._run, self.words = run, ()
        self.first_sentence, self.opens_with_pause, self.has_more = "", False, False

    def next_sentence(self) -> Generator[Wait | Frame, Any, str | None]:
        """Return the next sentence, or None at the end. Use it with `yield from` in a job."""
        return (yield from self.next_segment(0))

    def next_segment(self, size: int) -> Generator[Wait | Frame, Any, str | None]:
        """Return the next sentence, with those after it that have arrived and fit in `size` bytes.

        This first yields the silence of any pause, so call it once the last segment's audio has been yielded.
        """
        run = self._run
        if run.marks_segments and self.words:
            yield SpokenSegment(words=self.words)
        self.words = ()
        while (yield from self._wait_for_part()):
            if self.style != run.style and not self._is_pause_next:
                self.has_more = True
                break
            if not (part := self._take_part(size)):
                yield YIELD_SLOT
            elif not isinstance(part, Pause):
                self.words, text = part, spoken_text(part)
                self.first_sentence = self.first_sentence or text
                return text
            elif run.sample_rate:
                self.opens_with_pause |= not self.first_sentence
                # The stage will divide the audio's length by the rest of the speed.
                yield from pause_frames(part, run.speed, run.sample_rate, run.speed / run.own_speed)
        return None

    def _wait_for_part(self) -> Generator[Wait, Any, bool]:
        while not (found := self._find_part()):
            if found is not None:
                yield YIELD_SLOT
            elif self._next_input:
                self._append((yield Wait(self._next_input)))
            else:
                return False
        return True
