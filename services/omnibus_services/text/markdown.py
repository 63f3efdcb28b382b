"""Strips Markdown syntax and keeps all the words, one sentence or line at a time."""

import re

from markdown_it import MarkdownIt
from markdown_it.rules_inline import StateInline
from markdown_it.token import Token

# A reference definition would swallow its words, and so would most of what looks like HTML.
_PARSER = MarkdownIt("commonmark", {"html": False}).enable("strikethrough").disable("reference")
_TAGS = re.compile(r"</?(?:b|i|u|em|strong|br|sub|sup)\s*/?>|^\[[ xX]\]\s", re.IGNORECASE)
# These match delimiters whose other half is in another sentence.
_UNPAIRED_DELIMITERS = re.compile(
    r"\]\([^\s)]*+\)|(?<!\S)[*_~`]+(?=[^\s\d])|(?<=\S)[*_~`]+(?!\w)|(?<!\d)\*\*+|`+"
)
# A link's or an image's label holds at most one more level of brackets.
_NO_BRACKET = r"\\.|[^\[\]]"
_LINK_START = re.compile(rf"!?\[(?:{_NO_BRACKET}|\[(?:{_NO_BRACKET})*+\])*+\]\(")


def _plain_bracket(state: StateInline, silent: bool) -> bool:
    """Take a bracket that opens no link as text. The parser would search to the end of the text for each."""
    if not state.src.startswith(("[", "!["), state.pos) or _LINK_START.match(state.src, state.pos):
        return False
    if not silent:
        state.pending += state.src[state.pos]
    state.pos += 1
    return True


_PARSER.inline.ruler.before("link", "plain_bracket", _plain_bracket)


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
