"""Languages, which vLLM-Omni's clients name in English and others by code."""

import re

# For a model that tells the language from the text, and lists none.
_COMMON = (
    "af am ar as az ba be bg bn bo br bs ca cs cy da de el en es et eu fa fi fo fr gl gu ha haw he hi hr "
    "ht hu hy id is it ja jv ka kk km kn ko la lb ln lo lt lv mg mi mk ml mn mr ms mt my ne nl nn no oc pa "
    "pl ps pt ro ru sa sd si sk sl sn so sq sr su sv sw ta te tg th tk tl tr tt uk ur uz vi yi yo yue zh"
)
EVERY_LANGUAGE = tuple(_COMMON.split())
_CODES = {
    "arabic": "ar",
    "burmese": "my",
    "cantonese": "yue",
    "chinese": "zh",
    "czech": "cs",
    "danish": "da",
    "dutch": "nl",
    "english": "en",
    "finnish": "fi",
    "french": "fr",
    "german": "de",
    "greek": "el",
    "hebrew": "he",
    "hindi": "hi",
    "hungarian": "hu",
    "indonesian": "id",
    "italian": "it",
    "japanese": "ja",
    "khmer": "km",
    "korean": "ko",
    "lao": "lo",
    "macedonian": "mk",
    "malay": "ms",
    "norwegian": "no",
    "persian": "fa",
    "polish": "pl",
    "portuguese": "pt",
    "romanian": "ro",
    "russian": "ru",
    "spanish": "es",
    "swahili": "sw",
    "swedish": "sv",
    "tagalog": "tl",
    "thai": "th",
    "turkish": "tr",
    "vietnamese": "vi",
}


def language_code(language: str | None) -> str | None:
    """`English`, `en` and `en-US` are all `en`. None leaves the choice to the voice."""
    word = re.split("[-_]", (language or "").strip().lower())[0]
    return None if word in ("", "auto") else _CODES.get(word, word)


def language_name(language: str | None) -> str | None:
    """In English, with a capital."""
    return next((name.title() for name, code in _CODES.items() if code == language_code(language)), None)
