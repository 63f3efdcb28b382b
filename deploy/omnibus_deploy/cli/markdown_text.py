"""Takes the front matter and the HTML tags out of Markdown or plain text."""

import html
import re
import tomllib
from collections.abc import Iterator
from dataclasses import dataclass

from markdown_it import MarkdownIt
from markdown_it.token import Token

from omnibus_deploy.cli import mathml
from omnibus_deploy.cli.html_text import BLOCKS, html_to_markdown

_KEY = r"""[\w"'](?:[\w"'. -]|:(?=\S))*+"""
_YAML = re.compile(
    rf"""\s*+---[ \t]*+\n(?:(?:\#.*+)?\n)*+(?={_KEY}:)
        (?:(?:{_KEY}:|[ \t\#\]}}]|-\ ).*+\n|\n)++(?:---|\.\.\.)[ \t]*+$""",
    re.VERBOSE | re.MULTILINE,
)
_TOML = re.compile(r"\+\+\+[ \t]*+\n((?:(?!\+\+\+).*+\n)*+)\+\+\+[ \t]*+$", re.MULTILINE)
_FIELD = re.compile(rf"^({_KEY}):(.*)", re.MULTILINE)
_USUAL_KEYS = frozenset(("title", "author", "date", "description", "summary", "tags", "layout", "slug"))
_SENTENCE_END = re.compile(r"""[.!?…。！？]["'”’]?\s*+$""")

_BLOCK_PARSER = MarkdownIt("commonmark").disable(["inline", "reference"])
_INLINE_PARSER = (
    MarkdownIt("zero", {"html": True}).enable(["backticks", "escape", "html_inline"]).disable("text_join")
)
_NEED_NO_END = frozenset(("br", "hr", "img", "wbr", "p", "li", "td", "th", "tr"))
_ELEMENTS = {*BLOCKS, *_NEED_NO_END, *mathml.TAGS} | {
    *"""a abbr audio b big button cite code col colgroup del dfn em embed font h1 h2 h3 h4 h5 h6 i iframe
    input ins kbd label link mark meta nav noscript object option picture q rp rt ruby s samp script select
    small source span strike strong style sub sup svg tbody template textarea tfoot thead time title track tt
    u var video""".split()  # noqa: SIM905
}
_TAG = re.compile(r"<(/?)([a-z][a-z0-9]*+)(?=[\s/>])", re.IGNORECASE)
_END_TAG = re.compile(r"</([a-z][a-z0-9]*+)\s*+>")
_SCRIPT_TAG = re.compile(r"<(/?)(?:script|style)[\s>]", re.IGNORECASE)
_NO_ENTITY = re.compile(r"&(?!#?\w{1,32};)")


@dataclass
class _Lines:
    start: int
    end: int
    is_html_block: bool


def drop_front_matter(text: str) -> str:
    """`---` and `+++` may also be scene breaks, so what is in doubt is kept."""
    if (yaml := _YAML.match(text)) and _is_metadata(dict(_FIELD.findall(yaml[0]))):
        return text[yaml.end() :]
    if toml := _TOML.match(text):
        try:
            return text[toml.end() :] if tomllib.loads(toml[1]) else text
        except (ValueError, RecursionError):
            return text
    return text


def _is_metadata(fields: dict[str, str]) -> bool:
    """Dialogue is valid YAML too, but its speakers have capitals and its lines end as sentences do."""
    return not _USUAL_KEYS.isdisjoint(fields) or (
        any(key.lstrip("\"'_")[:1].islower() or key == "Title" for key in fields)
        and not any(map(_SENTENCE_END.search, fields.values()))
    )


def drop_html(text: str) -> str:
    """Replace HTML with its text. Blocks that hold none are left exactly as they are."""
    if "<!--" not in text and _ELEMENTS.isdisjoint(tag[2].lower() for tag in _TAG.finditer(text)):
        return text
    lines = text.split("\n")
    closed_blocks = BLOCKS.intersection(_END_TAG.findall(text.lower()))
    for block in list(_find_blocks(text)):
        source = "\n".join(lines[block.start : block.end])
        if "<" not in source:
            continue
        tokens = _INLINE_PARSER.parseInline(source)[0].children or []
        end_tags = "".join(token.content.lower() for token in tokens if token.type == "html_inline")
        closed = {*_END_TAG.findall(end_tags), *(closed_blocks if block.is_html_block else ())}
        if any(_is_html(token, closed) for token in tokens):
            page = "".join(each.content if _is_html(each, closed) else _as_text(each) for each in tokens)
            markdown = html_to_markdown(page, in_markdown=True)
            lines[block.start : block.end] = [
                f"\n{markdown}\n" if block.is_html_block else markdown,
                *["\0"] * (block.end - block.start - 1),  # These keep the later blocks' line numbers.
            ]
    return "\n".join(line for line in lines if line != "\0")


def _find_blocks(text: str) -> Iterator[_Lines]:
    """Yield all blocks but code. A blank line ends Markdown's HTML block, so its parts are joined again."""
    last, in_script = None, False
    for token in _BLOCK_PARSER.parse(text):
        if not token.map or token.type not in ("inline", "html_block", "code_block"):
            continue
        is_html = token.type != "inline" and _starts_element(token.content.lstrip())
        if last and last.is_html_block and (in_script or (is_html and token.map[0] <= last.end + 2)):
            last.end = token.map[1]
        elif token.type != "code_block":
            yield (last := _Lines(token.map[0], token.map[1], token.type == "html_block"))
        else:
            last = None
        if last and last.is_html_block and (slashes := _SCRIPT_TAG.findall(token.content)):
            in_script = not slashes[-1]


def _starts_element(text: str) -> bool:
    return (tag := _TAG.match(text)) is not None and tag[2].lower() in _ELEMENTS


def _is_html(token: Token, closed: set[str]) -> bool:
    """A placeholder may have an element's name, as `<title>` does, but it has no attribute or end tag."""
    tag = token.content.lower()
    if token.type != "html_inline" or tag in ("<strong>", "</strong>"):  # Some models take it for stress.
        return False
    if not (match := _TAG.match(tag)) or match[2] not in _ELEMENTS:
        return tag.startswith("<!--")
    if len(match[2]) == 1 and "=" not in tag:
        is_bare = not tag[match.end() :].strip(" />")  # This keeps `a<b and c>d`.
        return is_bare and (match[2] in closed or match[2] in _NEED_NO_END)
    return "=" in tag or match[2] in closed or match[2] in _NEED_NO_END


def _as_text(token: Token) -> str:
    """Return the token's source, escaped so that the HTML reader gives it back."""
    if token.type == "code_inline":
        return html.escape(token.markup + token.content + token.markup)
    source = {"text_special": token.markup, "hardbreak": "\\\n"}.get(token.type, token.content)
    return _NO_ENTITY.sub("&amp;", source).replace("<", "&lt;")
