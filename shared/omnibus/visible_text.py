"""Finds the characters of a name that do not show, or that change how the text around them shows."""

import re
import unicodedata

# Unicode calls these default-ignorable although they are not format characters. U+2800 is blank braille.
_BLANK = re.compile(
    "[\u034f\u115f\u1160\u17b4\u17b5\u180b-\u180f\u2065\u2800\u3164\ufe00-\ufe0f\uffa0\ufff0-\ufff8"
    "\U000e0000-\U000e0fff]"
)
# These are Arabic, Syriac, N'Ko, Mandaic, the scripts from Devanagari to Myanmar, Khmer, Mongolian, Balinese,
# Javanese and Adlam.
_JOINING = "\u0620-\u07ff\u0840-\u109f\u1780-\u18af\u1b00-\u1b7f\ua980-\ua9df\U0001e900-\U0001e95f"
_EMOJI = "\xa9\xae\u203c\u2049\u2122\u2139\u2194-\u27bf\u2934\u2935\u2b05-\u2b55\u3030\u303d\u3297\u3299"
_EMOJI += "\U0001f000-\U0001faff"
_HAN = "\u3400-\u9fff\uf900-\ufaff\U00020000-\U0003ffff"
# In these sequences, a character that does not show itself selects the shape of one that does.
_SHAPING = re.compile(
    "|".join(
        [
            "\U0001f3f4[\U000e0030-\U000e007a]{3,7}\U000e007f",  # This is a region's flag.
            f"[{_EMOJI}][\ufe0e\ufe0f]?(?:\u200d(?=[{_EMOJI}]))?",
            "[#*0-9]\ufe0f\u20e3",  # This is a keycap.
            f"[{_HAN}][\ufe00-\ufe0f\U000e0100-\U000e01ef]",
            "[\u1820-\u18aa][\u180b-\u180f]",  # Mongolian has selectors of its own.
            f"[{_JOINING}][\u200c\u200d]",
        ]
    )
)


def escape_hidden(text: str) -> str:
    """Write each hidden character as its escape, such as `\\u200b`. Other text comes back as it is."""
    shaping = {index for match in _SHAPING.finditer(text) for index in range(match.start() + 1, match.end())}
    return "".join(
        ascii(character)[1:-1] if _is_hidden(character) and index not in shaping else character
        for index, character in enumerate(text)
    )


def _is_hidden(character: str) -> bool:
    return unicodedata.category(character) in ("Cc", "Cf", "Cs", "Zl", "Zp") or bool(_BLANK.match(character))
