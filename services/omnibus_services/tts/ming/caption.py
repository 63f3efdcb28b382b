"""Builds the JSON caption that describes a voice to the model."""

import json
from typing import Any

from pydantic_core import from_json

from omnibus.errors import format_list, invalid_field, quote_text

# The keys mean number, speaker, dialect, style, pace, pitch, volume, emotion, music, and a known character.
_CAPTION: dict[str, Any] = {
    "序号": 1,
    "说话人": "speaker_1",
    **dict.fromkeys(("方言", "风格", "语速", "基频", "音量", "情感")),
    "BGM": dict.fromkeys(("Genre", "Mood", "Instrument", "Theme", "ENV", "SNR")),
    "IP": None,
}
# In training, speech over a background had these keys first.
_FIRST_WITH_BACKGROUND = ("序号", "说话人", "BGM", "情感")


def build_caption(instructions: str | None, plain_text_is_style: bool = False) -> str:
    """Fill the caption template that the model was trained on from a JSON object."""
    if not (text := (instructions or "").strip()).startswith("{"):
        return _fill({"风格": text}) if text and plain_text_is_style else text
    try:
        fields = from_json(text)
    except ValueError as error:
        raise invalid_field(
            "instructions", f"Its JSON is broken ({error}). Mend it, or send plain text."
        ) from None
    for key in fields.keys() - _CAPTION.keys():
        raise invalid_field(
            "instructions", f"There is no key {quote_text(key)}. The keys: {format_list(_CAPTION)}."
        )
    return _fill(fields)


def _fill(fields: dict[str, Any]) -> str:
    caption = _CAPTION | fields
    if isinstance(caption["BGM"], dict) and caption["BGM"].get("SNR") is not None:
        caption = dict.fromkeys(_FIRST_WITH_BACKGROUND) | caption
    return json.dumps({"audio_sequence": [caption]}, ensure_ascii=False)
