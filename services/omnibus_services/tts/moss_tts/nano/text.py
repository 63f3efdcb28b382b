"""Rewrites text by the rules of MOSS-TTS, with the differences that Nano's makers made."""

import unicodedata

from omnibus_services.tts.moss_tts.text import ADDRESS, ARROWS, NAME, rewrite, tidy

_BRACKETS = (
    ("_", " "),
    (r"\[\s*([^\[\]]+?)\s*\]", r'"\1"'),
    (r"\{\s*([^{}]+?)\s*\}", r'"\1"'),
    (r"[【〖『「]\s*([^】〗』」]+?)\s*[】〗』」]", r'"\1"'),
)


def prepare_text(text: str) -> str:
    text = tidy(rewrite(text, ARROWS), f"{ADDRESS}|{NAME}", _BRACKETS)
    last = text.rstrip("\"')]}）】》〉」』”’")[-1:]
    return text if last and unicodedata.category(last).startswith("P") else f"{text}。"
