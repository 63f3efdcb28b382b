"""Maps language codes to English names. vLLM-Omni's clients send names, and other clients send codes."""

import re

from langcodes import Language

# The keys are ISO 639 codes. The first name is the one that goes into prompts, and the others are aliases.
_NAMES = {
    "af": ["Afrikaans"],
    "am": ["Amharic"],
    "ar": ["Arabic"],
    "as": ["Assamese"],
    "az": ["Azerbaijani"],
    "ba": ["Bashkir"],
    "be": ["Belarusian"],
    "bg": ["Bulgarian"],
    "bn": ["Bengali"],
    "bo": ["Tibetan"],
    "br": ["Breton"],
    "bs": ["Bosnian"],
    "ca": ["Catalan", "Valencian"],
    "cs": ["Czech"],
    "cy": ["Welsh"],
    "da": ["Danish"],
    "de": ["German"],
    "el": ["Greek"],
    "en": ["English"],
    "es": ["Spanish", "Castilian"],
    "et": ["Estonian"],
    "eu": ["Basque"],
    "fa": ["Persian"],
    "fi": ["Finnish"],
    "fo": ["Faroese"],
    "fr": ["French"],
    "gl": ["Galician"],
    "gu": ["Gujarati"],
    "ha": ["Hausa"],
    "haw": ["Hawaiian"],
    "he": ["Hebrew"],
    "hi": ["Hindi"],
    "hr": ["Croatian"],
    "ht": ["Haitian Creole", "Haitian"],
    "hu": ["Hungarian"],
    "hy": ["Armenian"],
    "id": ["Indonesian"],
    "is": ["Icelandic"],
    "it": ["Italian"],
    "ja": ["Japanese"],
    "jv": ["Javanese"],
    "ka": ["Georgian"],
    "kk": ["Kazakh"],
    "km": ["Khmer"],
    "kn": ["Kannada"],
    "ko": ["Korean"],
    "la": ["Latin"],
    "lb": ["Luxembourgish", "Letzeburgesch"],
    "ln": ["Lingala"],
    "lo": ["Lao"],
    "lt": ["Lithuanian"],
    "lv": ["Latvian"],
    "mg": ["Malagasy"],
    "mi": ["Maori"],
    "mk": ["Macedonian"],
    "ml": ["Malayalam"],
    "mn": ["Mongolian"],
    "mr": ["Marathi"],
    "ms": ["Malay"],
    "mt": ["Maltese"],
    "my": ["Burmese", "Myanmar"],
    "ne": ["Nepali"],
    "nl": ["Dutch", "Flemish"],
    "nn": ["Nynorsk"],
    "no": ["Norwegian"],
    "oc": ["Occitan"],
    "pa": ["Punjabi", "Panjabi"],
    "pl": ["Polish"],
    "ps": ["Pashto", "Pushto"],
    "pt": ["Portuguese"],
    "ro": ["Romanian", "Moldavian", "Moldovan"],
    "ru": ["Russian"],
    "sa": ["Sanskrit"],
    "sd": ["Sindhi"],
    "si": ["Sinhala", "Sinhalese"],
    "sk": ["Slovak"],
    "sl": ["Slovenian"],
    "sn": ["Shona"],
    "so": ["Somali"],
    "sq": ["Albanian"],
    "sr": ["Serbian"],
    "su": ["Sundanese"],
    "sv": ["Swedish"],
    "sw": ["Swahili"],
    "ta": ["Tamil"],
    "te": ["Telugu"],
    "tg": ["Tajik"],
    "th": ["Thai"],
    "tk": ["Turkmen"],
    "tl": ["Tagalog"],
    "tr": ["Turkish"],
    "tt": ["Tatar"],
    "uk": ["Ukrainian"],
    "ur": ["Urdu"],
    "uz": ["Uzbek"],
    "vi": ["Vietnamese"],
    "yi": ["Yiddish"],
    "yo": ["Yoruba"],
    "yue": ["Cantonese"],
    "zh": ["Chinese", "Mandarin"],
}
_CODES = {name.lower(): code for code, names in _NAMES.items() for name in names}
# Models know Bokmål as Norwegian, and Filipino as Tagalog.
_WIDER_CODES = {"nb": "no", "fil": "tl"}

# A model that detects the language from the text, and lists none, advertises these.
EVERY_LANGUAGE = tuple(_NAMES)


def language_code(language: str | None) -> str | None:
    """Map `English`, `eng` and `en-US` to `en`. Nothing, `auto` or `und` gives None: the model chooses."""
    word = re.split("[-_]", (language or "").strip().lower())[0]
    if word in ("", "auto", "und"):
        return None
    code = _CODES.get(word, word)
    if re.fullmatch("[a-z]{2,3}", code):
        code = Language.get(code).prefer_macrolanguage().language or code
    return _WIDER_CODES.get(code, code)


def language_name(language: str | None) -> str | None:
    """Return the language's English name, or None if it is unknown."""
    names = _NAMES.get(language_code(language) or "")
    return names[0] if names else None
