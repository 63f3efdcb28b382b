"""Turns HTML into the Markdown that speech follows: headings, paragraphs and scene breaks."""

import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import count, islice
from typing import NamedTuple

import tinycss2
from selectolax.lexbor import LexborHTMLParser, LexborNode, SelectolaxError

from omnibus_deploy.cli.mathml import local_name, mathml_to_latex

MAX_DISPLAY_RULES = 500  # Each is matched against the whole page.

_UNSPOKEN = """
    head, title, script, style, template, noscript, noframes, iframe, svg, canvas, audio, video, select,
    textarea, button, nav, rt, rp, annotation, annotation-xml, dialog:not([open]), [hidden],
    [aria-hidden=true],
    [role~=navigation], [role~=doc-toc], [role~=doc-pagebreak], [role~=doc-noteref], sup > a[href*='#'],
    a[href*='#'] > sup, [epub\\:type~=toc], [epub\\:type~=pagebreak], [epub\\:type~=noteref]
"""
BLOCKS = frozenset(
    """address article aside blockquote caption center dd details div dl dt fieldset figcaption figure footer
    form header hgroup legend li main ol p pre section summary table tr ul""".split()  # noqa: SIM905
)
_HEADINGS = {f"h{level}": "#" * level + " " for level in range(1, 7)}
_PERMALINKS = (["¶"], ["#"], ["§"])
# An HTML parser takes XHTML's `<title/>` for an opening tag, and the rest of the page for its content.
_SELF_CLOSED = re.compile(r"<(?!br\b)([a-z][\w:-]*+)(?:\s[^<>]*)?/>", re.IGNORECASE)
_SUPERSCRIPTS = str.maketrans("0123456789+-−", "⁰¹²³⁴⁵⁶⁷⁸⁹⁺⁻⁻")
_SCENE_BREAK = re.compile(r"(?:[-*_#~•·—] ?){3,}+|[*#⁂❦]")
_FORMULA = "\ud800"  # This goes around LaTeX, which is not escaped. No parsed text holds a surrogate.
# These would be read as Markdown or as a mark. Each sentence is parsed alone, so any may start a block.
_SYNTAX = re.compile(
    rf"{_FORMULA}[^{_FORMULA}]*+{_FORMULA}"
    r"|[*_`~]|\\(?![a-zA-Z])|<(?=[a-zA-Z/])|&(?=#?\w{1,32};)|(?<=\])\("
    r"|(?i:(?<=\[pause)|(?<=\[voice)|(?<=\[rate)):"
    r"|(?:^|(?<=[.!?] ))(?:[>|]|[-+#=](?=[-#=\s]|$))",
    re.MULTILINE,
)


class DisplayRule(NamedTuple):
    selector: str
    hides: bool


class _Break(NamedTuple):
    """Ends a paragraph. `opening` is the Markdown that starts the next one."""

    opening: str = ""


def html_to_markdown(
    html: str, linked_rules: Callable[[str], list[DisplayRule]] = lambda _: [], in_markdown: bool = False
) -> str:
    """Return the text that a reader sees. `linked_rules` gives the rules of a style sheet by its link.

    With `in_markdown`, the text is Markdown already, so it keeps its lines and is not escaped.
    """
    page = LexborHTMLParser(_SELF_CLOSED.sub(lambda tag: f"{tag[0][:-2]}></{tag[1]}>", html))
    blocks: list[str] = []
    opening, texts = "", []
    within = "pre" if in_markdown else ""
    for piece in _walk(page.body, _find_hidden(page, linked_rules), within) if page.body else ():
        if isinstance(piece, str):
            texts.append(piece)
            continue
        paragraphs = list(_write_paragraphs("".join(texts), opening, in_markdown))
        blocks += paragraphs
        # A list item's number waits for its text, which may be in a paragraph inside it.
        opening, texts = piece.opening or ("" if paragraphs or "#" in opening else opening), []
    return "\n\n".join(blocks)


def display_rules(css: str) -> list[DisplayRule]:
    """Return the rules that hide or show elements on any screen."""
    return [
        DisplayRule(tinycss2.serialize(rule.prelude), hides)
        for rule in tinycss2.parse_stylesheet(css, skip_comments=True)
        if rule.type == "qualified-rule" and (hides := _hides(tinycss2.serialize(rule.content))) is not None
    ]


def _hides(declarations: str) -> bool | None:
    values = re.findall(r"(?<![\w-])(?:display|visibility)\s*+:\s*+([a-z]+)", declarations.lower())
    return bool({"none", "hidden"} & {*values}) if values else None


def _find_hidden(page: LexborHTMLParser, linked_rules: Callable[[str], list[DisplayRule]]) -> set[int]:
    """Return the ids of the nodes not to speak. Of two rules for a node, the later one counts."""
    rules = (
        rule
        for sheet in page.css("style, link[rel=stylesheet]")
        if sheet.attributes.get("media") in (None, "", "all", "screen")
        for rule in (
            display_rules(sheet.text())
            if sheet.tag == "style"
            else linked_rules(sheet.attrs.get("href") or "")
        )
    )
    hidden: dict[int, bool | None] = {}
    for selector, hides in islice(rules, MAX_DISPLAY_RULES):
        with suppress(SelectolaxError):  # A browser also skips a selector that it does not know.
            hidden |= {node.mem_id: hides for node in page.css(selector)}
    for node in page.css("[style]"):
        if (inline := _hides(node.attributes["style"] or "")) is not None:
            hidden[node.mem_id] = inline
    return {key for key, hides in hidden.items() if hides} | {node.mem_id for node in page.css(_UNSPOKEN)}


def _walk(body: LexborNode, hidden: set[int], within: str) -> Iterator[str | _Break]:
    """Yield the texts and the breaks between them. This keeps its own stack, since pages can nest deeply."""
    stack: list[tuple[LexborNode | str | _Break, str]] = [(_Break(), ""), (body, within)]
    numbers: dict[int, Iterator[int]] = {}
    while stack:
        node, within = stack.pop()  # `within` is the enclosing heading or `pre`, if any.
        if not isinstance(node, LexborNode):
            yield node
        elif node.is_text_node:
            text = (node.text_content or "").replace("\xad", "")  # This is a soft hyphen.
            yield text if within == "pre" else text.replace("\n", " ")
        elif node.is_element_node and (node.mem_id not in hidden or node.tag == "body"):
            tag = node.tag or ""
            if local_name(node) == "math":
                yield _FORMULA + mathml_to_latex(node) + _FORMULA
                continue
            children = [child for child in node.iter(include_text=True) if child.mem_id not in hidden]
            if (
                tag == "a"
                and within in _HEADINGS
                and [child.text_content for child in children] in _PERMALINKS
            ):
                continue
            if tag == "sup" and len(children) == 1 and children[0].is_text_node:
                yield node.text().translate(_SUPERSCRIPTS)
                continue
            before, after = (
                (" ", " ") if within in _HEADINGS and tag in (*BLOCKS, "br") else _edges(node, numbers)
            )
            within = tag if tag in _HEADINGS or tag == "pre" else within
            stack += [(each, within) for each in (after, *reversed(children), before)]


def _edges(node: LexborNode, numbers: dict[int, Iterator[int]]) -> tuple[str | _Break, str | _Break]:
    """Return what comes before an element's content, and what comes after it."""
    tag, parent = node.tag, node.parent
    if tag in _HEADINGS:
        return _Break(_HEADINGS[tag]), _Break()
    if tag == "li" and parent and parent.tag == "ol":
        first = re.fullmatch("[0-9]{1,3}", parent.attributes.get("start") or "")
        number = next(numbers.setdefault(parent.mem_id, count(int(first[0]) if first else 1)))
        return _Break(f"{number}. "), _Break()
    if tag in BLOCKS:
        return _Break(), _Break()
    if tag == "img":  # A book may set a chapter's first letter as a picture.
        return alt if len(alt := node.attributes.get("alt") or "") == 1 else "", ""
    return {"hr": "\n\n***\n\n", "br": "\n", "td": "\0", "th": "\0"}.get(tag or "", ""), ""


def _write_paragraphs(text: str, opening: str, in_markdown: bool) -> Iterator[str]:
    """Yield the Markdown of a block's text. NUL starts a table's cell, since no parsed text holds one."""
    text = ", ".join(filter(None, map(str.strip, text.split("\0"))))
    lines = "\n".join(" ".join(line.split()) for line in text.split("\n"))
    for paragraph in filter(None, re.split(r"\n\n+", lines)):
        escaped = (paragraph if in_markdown else _SYNTAX.sub(_escape, paragraph)).replace(_FORMULA, "")
        yield "***" if _SCENE_BREAK.fullmatch(paragraph) else opening + escaped
        opening = ""


def _escape(syntax: re.Match[str]) -> str:
    return syntax[0] if syntax[0].startswith(_FORMULA) else f"\\{syntax[0]}"
