"""Turns MathML into the inline LaTeX that speech reads."""

from collections.abc import Iterator

from selectolax.lexbor import LexborNode

# These go around and between an element's children.
_LAYOUTS = {
    "mfrac": (r"\frac{", "}{", "}"),
    **dict.fromkeys(("msup", "mover"), ("", "^{", "}")),
    **dict.fromkeys(("msub", "munder"), ("", "_{", "}")),
    **dict.fromkeys(("msubsup", "munderover"), ("", "_{", "}^{", "}")),
    "mroot": (r"\sqrt[", "]{", "}"),
}
# These take any number of children: what comes before, between and after them.
_LISTS = {
    **dict.fromkeys(("math", "mrow", "mstyle"), ("", "", "")),
    "msqrt": (r"\sqrt{", "", "}"),
    "mfenced": ("(", ", ", ")"),
    "mtable": (" ", r" \\ ", " "),
    "mtr": ("", ", ", ""),
}
_SIGNS = str.maketrans(
    {sign: f"\\{sign}" for sign in "{}%$"}
    | {"∑": r" \sum", "∏": r" \prod", "∫": r" \int", "\\": " "}
    | dict.fromkeys("\u2061\u2062\u2063\u2064", " ")  # These are invisible operators.
)
TAGS = frozenset(
    (*_LAYOUTS, *_LISTS, "mi", "mn", "mo", "mtext", "mspace", "mtd", "semantics", "annotation"),
)


def mathml_to_latex(math: LexborNode) -> str:
    """Return the formula with its delimiters, from its author's TeX if it has that."""
    annotation = math.css_first("[encoding='application/x-tex' i], [encoding=tex i]")
    # A description in words, or a label such as "equation", may also stand in `alttext`.
    alttext = math.attributes.get("alttext") or ""
    is_tex = not {*alttext}.isdisjoint("\\^_=") or not math.text().strip()
    latex = (annotation and annotation.text().strip()) or (is_tex and alttext) or "".join(_write(math))
    return rf"\({' '.join(latex.split())}\)" if latex.strip() else ""


def local_name(node: LexborNode) -> str:
    """Return the tag without a prefix, such as the `m:` of `m:math`."""
    return (node.tag or "").rpartition(":")[2]


def _write(math: LexborNode) -> Iterator[str]:
    stack: list[LexborNode | str] = [math]
    while stack:
        node = stack.pop()
        if isinstance(node, str):
            yield node
            continue
        tag, children = local_name(node), [child for child in node.iter() if child.is_element_node]
        if tag in ("annotation", "annotation-xml", "mphantom"):
            continue
        if not children:
            text = node.text().strip().translate(_SIGNS)
            is_words = tag == "mtext" or (len(text) > 1 and text.isalpha())
            yield rf" \text{{{text}}} " if is_words else text or " "
            continue
        separators = _LAYOUTS.get(tag, ())
        if len(separators) != len(children) + 1:
            before, between, after = _LISTS.get(tag, (" ", " ", " "))
            separators = (before, *[between] * (len(children) - 1), after)
        stack.append(separators[-1])
        # LaTeX has a root's index first.
        for child, separator in zip(
            children if tag == "mroot" else children[::-1], separators[-2::-1], strict=True
        ):
            stack += [child, separator]
