"""Strips Markdown syntax and keeps all the words, one sentence or line at a time."""

import re

from markdown_it import MarkdownIt
from markdown_it.token import Token

# A reference definition would swallow its words, and so would most of what looks like HTML.
_PARSER = MarkdownIt("commonmark", {"html": False}).enable("strikethrough").disable("reference")
_TAGS = re.compile(r"</?(?:b|i|u|em|strong|br|sub|sup)\s*/?>|^\[[ xX]\]\s", re.IGNORECASE)
# These match delimiters whose other half is in another sentence.
_UNPAIRED_DELIMITERS = re.compile(
    r"\]\([^\s)]*\)|(?<!\S)[*_~`]+(?=[^\s\d])|(?<=\S)[*_~`]+(?!\w)|(?<!\d)\*\*+|`+"
)


def strip_markdown(text: str) -> str:
    text = " ".join(filter(None, map(_plain_text, _PARSER.parse(text))))
    if text.startswith("|"):
        text = ", ".join(filter(None, map(str.strip, text.split("|"))))
    return text


def _plain_text(token: Token) -> str:
    match token.type:
        case "inline" | "image":
            return "".join(map(_plain_text, token.children or ()))
        case "text":
            return _UNPAIRED_DELIMITERS.sub("", _TAGS.sub(" ", token.content))
        case "text_special" | "code_inline" | "fence" | "code_block":
            return token.content
        case "softbreak" | "hardbreak":
            return " "
        case "list_item_open" if token.info:
            return f"{token.info}."
    return ""
