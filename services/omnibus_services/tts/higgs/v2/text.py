"""Writes a text's punctuation and sound tags as Higgs Audio v2 was trained to read them."""

import re

# Each sound is one event, or has a start and an end.
_EVENTS = {
    "laugh": "Laughter",
    "music": "Music",
    "applause": "Applause",
    "cheering": "Cheering",
    "cough": "Cough",
}
_SPANS = {"humming": "Humming", "music": "Music", "sing": "Singing"}
_SOUNDS = {f"[{name}]": f"<SE>[{sound}]</SE>" for name, sound in _EVENTS.items()} | {
    f"[{name} {edge}]": f"<SE_{edge[0]}>[{sound}]</SE_{edge[0]}>"
    for name, sound in _SPANS.items()
    for edge in ("start", "end")
}
SOUND_MARKS = r"</?SE(?:_[se])?>"
TAGS = "|".join([*map(re.escape, _SOUNDS), SOUND_MARKS])

_PUNCTUATION = str.maketrans(
    dict(zip("。：；？！【】《》“”‘’、—·「」『』", '.:;?![]<>""\'\',-.""""', strict=True))
    | dict.fromkeys("()（）", " ")
    | {"，": ", ", "…": "..."}
)
_WORDS = {"°F": " degrees Fahrenheit", "°C": " degrees Celsius"} | _SOUNDS
_ENDINGS = (*".!?,;\"'", "</SE>", "</SE_e>")


def prepare_text(text: str) -> str:
    text = text.translate(_PUNCTUATION)
    for written, spoken in _WORDS.items():
        text = text.replace(written, spoken)
    text = " ".join(text.split())
    return text if text.endswith(_ENDINGS) else f"{text}."
