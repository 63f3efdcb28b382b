"""Moves the word times of a `Text` frame from one piece of audio to a longer one."""

from omnibus.protocol.frames import Text


def shift_words(frame: Text, seconds: float, speed: float = 1) -> Text:
    """Add `seconds` to each time, and then divide it by `speed`."""
    words = [
        word | {key: round(max(word[key] + seconds, 0) / speed, 3) for key in ("start", "end")}
        for word in frame.words or ()
    ]
    return frame.model_copy(update={"words": words})
