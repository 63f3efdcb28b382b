"""Converts espeak-ng's IPA to the alphabet that Kokoro was trained on, where a diphthong is one letter."""

import re

from omnibus_services.text.readings import any_of

_COMMON = {
    "aɪ": "I",
    "aʊ": "W",
    "eɪ": "A",
    "oʊ": "O",
    "əʊ": "Q",
    "ɔɪ": "Y",
    "dʒ": "ʤ",
    "tʃ": "ʧ",
    "c\u0327": "ç",
}
_ENGLISH = _COMMON | {"ɚ": "əɹ", "ɐ": "ə", "r": "ɹ", "x": "k", "ɬ": "l", "ʲ": "", "ɾ": "T", "ʔ": "t"}
_ENGLISH |= {"n\u0329": "ᵊn", "l\u0329": "ᵊl", "\u0303": "", "o": "ɔ"}
_SPELLINGS = {
    "en-us": _ENGLISH | {"ɜːɹ": "ɜɹ", "ɜː": "ɜɹ", "ɪə": "iə", "ː": ""},
    "en": _ENGLISH | {"eə": "ɛː", "iə": "ɪə"},
}
_OTHER = _COMMON | {"dz": "ʣ", "ts": "ʦ"}


def ipa_to_kokoro(ipa: str, espeak_voice: str) -> str:
    spellings = _SPELLINGS.get(espeak_voice, _OTHER)
    return re.sub(any_of(spellings), lambda match: spellings[match[0]], ipa)
