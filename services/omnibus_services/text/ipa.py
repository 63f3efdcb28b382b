"""Rewrites a pronunciation that a user gives as espeak-ng would write it, since the voices learnt from that.

It may be IPA as dictionaries print it, or in misaki's alphabet, where a diphthong is one capital letter.
"""

import re
import unicodedata

VOWELS = "aeiouyæøœɐɑɒɔɘəɚɛɜɝɞɤɨɪɯɵɶʉʊʌʏᵻ"
STRESS_MARKS = "ˈˌ"

_MISAKI = {"A": "eɪ", "I": "aɪ", "O": "oʊ", "Q": "əʊ", "W": "aʊ", "Y": "ɔɪ", "T": "ɾ", "ᵊ": "ə"}
_LIGATURES = {"ʤ": "dʒ", "ʧ": "tʃ", "ʣ": "dz", "ʦ": "ts", "ʥ": "dʑ", "ʨ": "tɕ"}
_LOOKALIKES = {"g": "ɡ", "'": "ˈ", "’": "ˈ", ",": "ˌ", ":": "ː", "ǝ": "ə", "ε": "ɛ", "ʳ": "(r)"}
# These mark syllables, ties and the weak half of a diphthong. They have no sound, and espeak-ng omits them.
_NOTATION = dict.fromkeys("/[].·-‿\u0361\u035c\u032f\u200d", "")
_SYMBOLS = str.maketrans(_MISAKI | _LIGATURES | _LOOKALIKES | _NOTATION)

_SYLLABLE = re.compile(rf"[{VOWELS}]+|.\u0329")
_EARLY_STRESS = re.compile(rf"([{STRESS_MARKS}])((?:(?!.\u0329)[^{VOWELS}{STRESS_MARKS} ])+)")

# Each rule is a pattern and its replacement. They apply in order, once stress stands before the vowel.
_ENGLISH = [
    ("r", "ɹ"),
    ("ɫ", "l"),
    ("t\u032c", "ɾ"),
    ("ʌɪ", "aɪ"),
    ("l\u0329", "əl"),
    ("m\u0329", "əm"),
    ("(?<!ʔ)n\u0329", "ən"),
    ("ɹ\u0329|ə˞", "ɚ"),
    (f"(?:ɝ|ɜ˞|(?<=[{STRESS_MARKS}])ɚ)ː?", "ɜːɹ"),
    ("e(?![ɪəː])", "ɛ"),
    # American dictionaries leave length unmarked.
    (f"([uɑɜ]|ɔ(?!ɪ)|(?<=[{STRESS_MARKS}])i(?!ə))(?![ː\u0303])", r"\1ː"),
    (f"ɜːɹ(?![{STRESS_MARKS}]?[{VOWELS}])", "ɜː"),
]
_AMERICAN = [("əʊ", "oʊ"), ("ɒ", "ɑː"), (f"(?<![{STRESS_MARKS}])əɹ(?![{STRESS_MARKS}]?[{VOWELS}])", "ɚ")]
_BRITISH = [("oʊ", "əʊ"), ("æ", "a"), ("ɚ", "əɹ"), ("ɾ", "t")]
_ACCENTS = {"en-us": _AMERICAN, "en": _BRITISH, "en-gb": _BRITISH}


def to_espeak(ipa: str, espeak_voice: str) -> str:
    """A symbol that is not known here stays, so that the caller can refuse it."""
    ipa = unicodedata.normalize("NFD", ipa).translate(_SYMBOLS)
    english = espeak_voice.partition("-")[0] == "en"
    if english and espeak_voice != "en-us":  # Only Americans say an optional r with no vowel after it.
        ipa = re.sub(rf"\([rɹ]\)(?![{STRESS_MARKS}]?[{VOWELS}])", "", ipa)
    words = re.sub("[()]", "", ipa).split()
    ipa = " ".join(_place_stress(word, last=espeak_voice.startswith("fr")) for word in words)
    for pattern, replacement in (*(_ENGLISH if english else ()), *_ACCENTS.get(espeak_voice, ())):
        ipa = re.sub(pattern, replacement, ipa)
    return ipa


def possessive_ending(ipa: str) -> str:
    """Return how English says 's after a word."""
    return "ɪz" if ipa[-1] in "szʃʒ" else "s" if ipa[-1] in "ptkfθ" else "z"


def _place_stress(word: str, last: bool) -> str:
    """Dictionaries mark no stress on one syllable, nor in French, where it is on the last."""
    if any(mark in word for mark in STRESS_MARKS):
        return _EARLY_STRESS.sub(r"\2\1", word)
    syllables = list(_SYLLABLE.finditer(word))
    full = [syllable.start() for syllable in syllables if syllable[0] != "ə"]
    return f"{word[: full[-1]]}ˈ{word[full[-1] :]}" if full and (last or len(syllables) == 1) else word
