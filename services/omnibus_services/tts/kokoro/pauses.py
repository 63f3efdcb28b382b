"""Sets the pauses of Kokoro's speech, which follow the text's punctuation."""

from dataclasses import replace

import numpy as np

from omnibus_services.engine.vad import find_runs
from omnibus_services.text.phoneme_times import SILENT
from omnibus_services.tts.kokoro.network import LEAD_FRAMES, EncodedSentence

# The model makes pauses of about these lengths, in seconds, within one pass.
SENTENCE_PAUSE, CLAUSE_PAUSE = 0.4, 0.25
MAX_UNMARKED_FRAMES = 6  # This is 150 ms, a little more than the closure of a "p" or a "t".
PAUSE_DB = -35  # Speech that is this far below its peak is heard as a pause.

_PAUSES = dict.fromkeys(".!?…。！？।॥", SENTENCE_PAUSE) | dict.fromkeys(",;:—–", CLAUSE_PAUSE)
_CLOSERS = " \"'”’»)]*_"


def pause_after(text: str) -> float:
    """Text that ends with no punctuation gets no pause, since its sentence may go on."""
    return _PAUSES.get(text.rstrip(_CLOSERS)[-1:], 0)


def shorten_unmarked_pauses(sentence: EncodedSentence, phonemes: str) -> EncodedSentence:
    """In a long clause the model may stop for longer than at a comma. Drop the quietest of those frames."""
    decibels = sentence.decibels
    is_marked = np.array([True, *(phoneme in SILENT and phoneme != " " for phoneme in phonemes), True])
    is_marked = np.repeat(is_marked, np.diff(sentence.ends, prepend=0))
    is_kept = np.ones(sentence.frames, bool)
    for start, end in find_runs(decibels < PAUSE_DB):
        if not is_marked[start : end + LEAD_FRAMES].any():
            is_kept[start + decibels[start:end].argsort(kind="stable")[:-MAX_UNMARKED_FRAMES]] = False
    kept = np.flatnonzero(is_kept)
    ends = kept.searchsorted(sentence.ends - LEAD_FRAMES) + LEAD_FRAMES
    return replace(sentence.select(kept), ends=ends)
