"""Strips Markdown syntax and keeps all the words, one sentence or line at a time."""

import re

from markdown_it import MarkdownIt
from markdown_it.rules_inline import StateInline
from markdown_it.token import Token

# A reference definition would swallow its words, and so would most of what looks like HTML.
# Left unjoined, an escaped sign can be told from markup.
_PARSER = (
    MarkdownIt("commonmark", {"html": False}).enable("strikethrough").disable(["reference", "text_join"])
)
_TAGS = re.compile(r"</?(?:b|i|u|em|strong|br)\s*/?>|^\[[ xX]\]\s", re.IGNORECASE)
_RAISED_OR_LOWERED = re.compile(r"<sup>([-+]?\d+)</sup>|</?su[bp]>", re.IGNORECASE)
_SUPERSCRIPTS = str.maketrans("-+0123456789", "⁻⁺⁰¹²³⁴⁵⁶⁷⁸⁹")
# Markdown would take the signs of LaTeX and of arithmetic for emphasis and escapes.
_MATHS = re.compile(
    r"\$\$[^$]++\$\$|\$(?=[^$]*?[\\^_])[^\s$][^$]*+(?<!\s)\$(?!\d)"
    r"|\\\(.+?\\\)|\\\[(?=[^\[\]]*?[\\^_=]\w|[^\[\]]*?=).+?\\\]"
    r"|(?:(?<=[\d)])|(?<=\b[a-z]))\*\*?(?=\d|[a-z]\b)|(?<=\d)\*(?=\()|(?<=[\w)] )\*\*(?= [\d(])"
)
_COMPARISON = re.compile(r">(?:=|[-$€£.]?\d| [-$€£]?[\d.,]++\W*+$)")  # This starts no block quote.
_TABLE_ROW = re.compile(r"\| |\|.*\|$")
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


def _maths(state: StateInline, silent: bool) -> bool:
    if not (maths := _MATHS.match(state.src, state.pos, state.posMax)):
        return False
    if not silent:
        state.push("code_inline", "", 0).content = maths[0]
    state.pos = maths.end()
    return True


_PARSER.inline.ruler.before("link", "plain_bracket", _plain_bracket)
_PARSER.inline.ruler.before("escape", "maths", _maths)


def strip_markdown(text: str) -> str:
    tokens = _PARSER.parse(f"\\{text}" if _COMPARISON.match(text) else text)
    text = " ".join(filter(None, map(_plain_text, tokens)))
    if _TABLE_ROW.match(text):
        text = ", ".join(filter(None, map(str.strip, text.split("|"))))
    return text


def _plain_text(token: Token) -> str:
    match token.type:
        case "inline" | "image":
            return "".join(map(_plain_text, token.children or ()))
        case "text":
            text = _RAISED_OR_LOWERED.sub(lambda tag: (tag[1] or "").translate(_SUPERSCRIPTS), token.content)
            return _UNPAIRED_DELIMITERS.sub("", _TAGS.sub(" ", text))
        case "text_special" | "code_inline" | "fence" | "code_block":
            return token.content
        case "softbreak" | "hardbreak":
            return " "
        case "list_item_open" if token.info:
            return f"{token.info}."
    return ""
