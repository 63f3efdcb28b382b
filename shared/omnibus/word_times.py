"""Moves the word times of a `Text` frame from one piece of audio to a longer one."""

from omnibus.protocol.frames import Text


def shift_words(frame: Text, seconds: float, speed: float = 1) -> Text:
    """Add `seconds` to each time, and then divide it by `speed`."""
    words = [
        word | {key: round((word[key] + seconds) / speed, 3) for key in ("start", "end")}
        for word in frame.words or ()
    ]
    return frame.model_copy(update={"words": words})


def place_words(frame: Text, start: float, voice: str | None = None) -> Text:
    """Time a run's words from the start of the reply, and name their voice. None starts before its run."""
    words = [
        word
        | {key: round(start + max(word[key], 0), 3) for key in ("start", "end")}
        | ({"voice": voice} if voice else {})
        for word in frame.words or ()
    ]
    return frame.model_copy(update={"words": words})
