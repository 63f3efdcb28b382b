"""Decides which language a window is in, and where within it the language changes."""

from collections.abc import Sequence

import numpy as np

from omnibus_services.engine.vad import find_runs
from omnibus_services.transcriber.window import MIN_UTTERANCE_SECONDS

Languages = dict[str, float]  # Each language has a probability.

_CLEAR, _LIKELY, _POSSIBLE, _ABSENT, _RULED_OUT = 0.9, 0.7, 0.3, 0.2, 0.05
_SWITCH_ODDS = 10  # Away from a switch, a new language must be this many times as likely as the current one.
_TIE_ODDS, _MAX_TIED = 3, 3


def likeliest(languages: Languages) -> str:
    return max(languages, key=languages.__getitem__)


def is_clear(languages: Languages) -> bool:
    return max(languages.values()) > _CLEAR


def has_likely_language(window: Languages) -> bool:
    """In heavy noise none stands out, and the language of any utterance is a guess."""
    return max(window.values()) >= _POSSIBLE


def candidate_languages(
    current: str | None, languages: Languages, speech_seconds: float, at_switch: bool
) -> list[str]:
    """Return the languages that a window may be in. It takes evidence to leave the current one.

    In a few seconds Spanish can tie with Catalan, and German with Yiddish. Only decoding tells them apart.
    """
    ranked = sorted(languages, key=languages.__getitem__, reverse=True)
    best, default = languages[ranked[0]], current or ranked[0]
    is_ruled_out = best > max(_POSSIBLE, _SWITCH_ODDS * languages[default])
    if current == ranked[0] or speech_seconds < MIN_UTTERANCE_SECONDS or not (is_ruled_out or at_switch):
        return [default]
    tied = [code for code in ranked[:_MAX_TIED] if languages[code] * _TIE_ODDS > best]
    return tied if is_ruled_out or default in tied else [default, *tied]


def find_other_language(
    window: Languages, utterances: Sequence[Languages], speech_seconds: Sequence[float]
) -> tuple[int, int] | None:
    """Return the start and stop of the first run of utterances that seem to be in another language.

    A few seconds often leave related languages tied, so it is enough that one language is absent for a while.
    An utterance can also sound like a language that is not spoken at all, which the whole window shows.
    """
    if not has_likely_language(window):
        return None
    heard = [each for each in utterances if window[likeliest(each)] >= _RULED_OUT]
    clearest = max(heard, key=lambda each: max(each.values()), default=None)
    if clearest is None or max(clearest.values()) < _LIKELY:
        return None
    probabilities = np.array([each[likeliest(clearest)] for each in utterances])
    for start, stop in find_runs(probabilities < 0.5):
        is_long = sum(speech_seconds[start:stop]) >= 2 * MIN_UTTERANCE_SECONDS
        has_clear = any(map(is_clear, utterances[start:stop]))
        if probabilities[start:stop].min() < _ABSENT and (is_long or has_clear):
            return start, stop
    return None
