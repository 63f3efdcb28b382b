"""Languages, which vLLM-Omni's clients name in English and others by code."""

import re

_CODES = {
    "chinese": "zh",
    "english": "en",
    "french": "fr",
    "german": "de",
    "hindi": "hi",
    "italian": "it",
    "japanese": "ja",
    "korean": "ko",
    "portuguese": "pt",
    "russian": "ru",
    "spanish": "es",
}


def language_code(language: str | None) -> str | None:
    """`English`, `en` and `en-US` are all `en`. None leaves the choice to the voice."""
    word = re.split("[-_]", (language or "").strip().lower())[0]
    return None if word in ("", "auto") else _CODES.get(word, word)
