"""Decides which language a window is in, and where within it the language changes."""

from collections.abc import Sequence

import numpy as np

from omnibus_services.engine.vad import find_runs
from omnibus_services.transcriber.window import MIN_UTTERANCE_SECONDS

Languages = dict[str, float]  # Each language has a probability.

_CLEAR = 0.9
_SWITCH_ODDS = 10  # A new language must be this many times as likely as the current one.


def likeliest(languages: Languages) -> str:
    return max(languages, key=languages.__getitem__)


def choose_language(current: str, languages: Languages, speech_seconds: float) -> str:
    """Keep the current language unless there is strong evidence for another."""
    other = likeliest(languages)
    is_strong = languages[other] > max(0.5, _SWITCH_ODDS * languages[current])
    return other if is_strong and speech_seconds >= MIN_UTTERANCE_SECONDS else current


def find_switch(utterances: Sequence[Languages], speech_seconds: Sequence[float]) -> int | None:
    """Return the index of the first utterance at which the language seems to change.

    The encoder blurs a second language, so it is enough that the first is clearly absent for a while.
    """
    is_clear = [max(each.values()) > _CLEAR for each in utterances]
    if not any(is_clear):
        return None
    language = likeliest(utterances[is_clear.index(True)])
    probabilities = np.array([each[language] for each in utterances])
    for start, stop in find_runs(probabilities < 0.5):
        is_long = sum(speech_seconds[start:stop]) >= 2 * MIN_UTTERANCE_SECONDS
        if probabilities[start:stop].min() < 1 - _CLEAR and (is_long or any(is_clear[start:stop])):
            return start or stop
    return None
