"""Writes a text's punctuation as CosyVoice's own front end does."""

import re

from omnibus_services.text.spellers import guess_language

_STOPS, _CHINESE_STOPS = ".?!;:", "。？！；：、?!;"
_CHINESE_SIGNS = str.maketrans({"²": "平方", "³": "立方", ".": "。"} | dict.fromkeys("（）【】`", ""))
_SPACE_BESIDE_CHINESE = re.compile(r"(?<![!-~]) | (?![!-~])")


def prepare_text(text: str) -> str:
    stops = _STOPS
    if guess_language(text) == "zh":
        text = _SPACE_BESIDE_CHINESE.sub("", text).translate(_CHINESE_SIGNS)
        text, stops = text.replace(" - ", "，").replace("——", " ").rstrip("，,、"), _CHINESE_STOPS
    # The text ends in a stop, and a run of stops is its first.
    return re.sub(f'([{stops}]["”]?)[{stops}]+', r"\1", text + stops[0])
