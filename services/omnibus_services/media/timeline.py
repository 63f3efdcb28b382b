"""Finds where a container's timestamps leave a hole in its sound, as a late start or a dropout does."""

from collections import deque
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Generic, NamedTuple, TypeVar

import av
from av.container import InputContainer

_Content = TypeVar("_Content")

# Other formats store no timestamps. FFmpeg estimates theirs, and wrongly so once the sample rate changes.
_TIMED_DEMUXERS = ("mov", "matroska", "mpeg", "mpegts", "avi", "asf", "ogg")
_MIN_HOLE_SECONDS = 0.1  # Anything shorter may be an encoder's delay or jitter.
_LOOKAHEAD = 16  # After a true hole, this many pieces are all late. A stray timestamp makes only one late.
# A broadcast format's clock starts anew where two streams were joined. A longer jump is taken for that.
_MAX_BROADCAST_HOLE_SECONDS = 600
_MAX_OVERLAP_SECONDS = 1


class Piece(NamedTuple, Generic[_Content]):
    """A packet or a decoded frame, with its timestamp and its length in seconds."""

    content: _Content
    time: float | None
    seconds: float


def add_up_holes(
    container: InputContainer, pieces: Iterable[Piece[_Content]]
) -> Iterator[tuple[Piece[_Content], float]]:
    """Yield each piece with the total seconds of silence that belong before it.

    As in a player, time starts with the earliest stream, whatever the clock reads then.
    """
    if container.format.name.partition(",")[0] not in _TIMED_DEMUXERS or container.start_time is None:
        yield from ((piece, 0.0) for piece in pieces)
        return
    is_broadcast = av.format.Flags.ts_discont in av.format.Flags(container.format.flags)
    upcoming = _measure_lags(pieces, container.start_time / av.time_base)
    window = deque(islice(upcoming, _LOOKAHEAD))
    silence = settled_lag = 0.0
    while window:
        piece, lag = window[0]
        if lag - settled_lag > _MIN_HOLE_SECONDS:
            hole = min(lag for _, lag in window) - settled_lag
            if hole > _MIN_HOLE_SECONDS:
                settled_lag += hole
                silence += 0 if is_broadcast and hole > _MAX_BROADCAST_HOLE_SECONDS else hole
        elif settled_lag - lag > _MAX_OVERLAP_SECONDS:  # The clock went back, and no sound is to be lost.
            settled_lag = min(settled_lag, max(lag for _, lag in window))
        yield piece, silence
        window.popleft()
        window.extend(islice(upcoming, 1))


def _measure_lags(pieces: Iterable[Piece[_Content]], clock: float) -> Iterator[tuple[Piece[_Content], float]]:
    """Yield each piece with how far its timestamp lies after the end of the sound before it."""
    lag = 0.0
    for piece in pieces:
        if piece.time is not None:
            lag = piece.time - clock
        yield piece, lag
        clock += piece.seconds
