"""Reads a formula in LaTeX, such as `$A = \\pi r^2$`. Between its delimiters, other classes apply."""

import re
from re import Match

from omnibus_services.text.english import fractions, maths
from omnibus_services.text.english.maths import COMPARISONS, OPERATORS, power
from omnibus_services.text.english.numbers import AMOUNT, amount
from omnibus_services.text.readings import Reading, TokenClass, before, classify, word_class

# Each command is followed by the sign that it prints.
_SIGNS = """le≤ leq≤ ge≥ geq≥ lt< gt> ne≠ neq≠ approx≈ sim≈ ll≪ gg≫ equiv≡ propto∝ in∈ notin∉ subset⊂
subseteq⊆ pm± mp∓ div÷ cdot⋅ times⋅ sqrt√ infty∞ sum∑ prod∏ int∫ nabla∇ cup∪ cap∩ emptyset∅ forall∀
exists∃ neg¬ land∧ lor∨ Rightarrow⇒ iff⇔"""
_NAMES = {sign: f"is {words}" for sign, words in COMPARISONS.items()} | OPERATORS
# Any other command, such as a Greek letter, is read by its name.
_COMMANDS = {
    **{entry[:-1]: _NAMES[entry[-1]] for entry in _SIGNS.split()},
    **dict.fromkeys(("to", "rightarrow"), "goes to"),
    **dict.fromkeys(("dots", "ldots", "cdots"), "and so on"),
    "sin": "sine",
    "cos": "cosine",
    "tan": "tangent",
    "ln": "the natural log of",
    "lim": "the limit",
    "vec": "vector",
    "circ": "degrees",
    "mid": "given",
    "%": "percent",
    "$": "dollars",
    "\\": ",",
}
_LAYOUT = (
    r"\\(?:left|right|[bB]igg?|[dt]?frac|binom|q?quad|displaystyle|boxed"
    r"|math[a-z]{2,4}|operatorname)(?![A-Za-z])"
)
_GROUP = r"\{(?:[^{}]|\{[^{}]*+\})*+\}"
_BOUNDED = r"\\(?:sum|prod|int)"
_BOUNDS_BEFORE = re.compile(rf"{_BOUNDED}_(?:{_GROUP}|\w)$")
_LIMIT_BEFORE, _SUM_BEFORE = re.compile(r"\\lim$"), re.compile(rf"{_BOUNDED}$")
_BINOMIAL_BEFORE = re.compile(r"\\binom\{[^{}]*$")
_SUM_ABOVE = re.compile(r"frac\{(?:[^{}]|\{[^{}]*\})+?(?:[-+]|\\pm)(?:[^{}]|\{[^{}]*\})*$")
_IS_MATHS = re.compile(r"[\\^_=<>]|^[^ ]*[A-Za-z][^ ]*$|^\d+$|^\w+(?: ?[-+*/] ?\w+)+$|^[A-Za-z(]")


def _subscript(match: Match[str]) -> str:
    return "as" if before(match, _LIMIT_BEFORE) else "from" if before(match, _SUM_BEFORE) else "sub"


def _superscript(match: Match[str]) -> str:
    exponent = match[1] or match[2]
    if before(match, _BOUNDS_BEFORE):
        return f"to {amount(exponent)} of" if exponent and exponent.isdecimal() else f"to {exponent or ''}"
    return power(exponent) if exponent else "to the power of"


def _denominator(match: Match[str]) -> str:
    return (
        "choose" if before(match, _BINOMIAL_BEFORE) else ", all over" if before(match, _SUM_ABOVE) else "over"
    )


def _variables(match: Match[str]) -> str:
    """Letters side by side are a product, so each is named. A capital tells A from the article."""
    return " ".join(match[0].replace("a", "A"))


_IN_A_FORMULA = (
    TokenClass(
        re.compile(r"\d{1,9}(?= ?\\[dt]?frac\{\d+\}\{\d+\})"), lambda match: f"{amount(match[0])} and", "0"
    ),
    TokenClass(
        re.compile(r"\\[dt]?frac\{([1-9])\}\{([2-9])\}"),
        lambda match: fractions.fraction(int(match[1]), int(match[2])) if match[1] < match[2] else None,
        "\\",
    ),
    word_class(r"\\sqrt\[3\]", "the cube root of", "\\"),
    TokenClass(
        re.compile(r"\\(sum|prod|int)(?=_)"), lambda match: _COMMANDS[match[1]].removesuffix(" of"), "\\"
    ),
    TokenClass(re.compile(r"\\(?:text\w{0,2}|mathrm)\{([A-Za-z ]*)\}"), lambda match: match[1], "\\"),
    word_class(rf"{_LAYOUT}|\\[ ,;:!{{}}]|\\(?:begin|end)\{{\w+\*?\}}|\^(?=\{{?\\circ)", "", "\\^"),
    TokenClass(re.compile(r"\\([A-Za-z]+|[%$\\])"), lambda match: _COMMANDS.get(match[1], match[1]), "\\"),
    TokenClass(re.compile(r"\^(?:(\d{1,9})|\{(-?\d{1,9})\})?"), _superscript, "^"),
    TokenClass(re.compile("_"), _subscript, "_"),
    TokenClass(re.compile(r"\}\{"), _denominator, "}"),
    word_class("[{}&]", "", "{}&"),
    word_class("[-−–]", "minus", "-−–"),
    word_class("[*×]", "times", "*×"),
    word_class("/", "over", "/"),
    word_class("!(?!=)", "factorial", "!"),
    word_class("'", "prime", "'"),
    word_class(r"(?<= )\|(?= )", "given", "|"),
    word_class(r"(?<=[fghPO'])(?=\()\(", "of (", "("),
    TokenClass(re.compile("[<>](?!=)"), lambda match: _NAMES[match[0]], "<>"),
    TokenClass(re.compile(r"(?!sin|cos|tan|log|max|min|exp|mod)[A-Za-z]{1,3}(?![A-Za-z])"), _variables, "Aa"),
    TokenClass(re.compile(AMOUNT), lambda match: amount(match[0]), "0."),
    *maths.CLASSES,
    *fractions.CLASSES,
)


def _formula(match: Match[str]) -> list[Reading] | None:
    start, end = match.span(match.lastindex or 0)
    if match[0][0] == "$" and not _IS_MATHS.search(match.string[start:end]):
        return None
    inside = classify(match.string[start:end], _IN_A_FORMULA)
    shifted = (Reading(start + low, start + high, spoken) for low, high, spoken in inside)
    return [Reading(match.start(), start, ""), *shifted, Reading(end, match.end(), "")]


# As in Pandoc, a dollar sign opens a formula before a non-space, and closes it after one and before no digit.
FORMULA = re.compile(
    r"\$\$ ?([^$]{1,400}?) ?\$\$|(?<!\w)\$(?! )((?:\\\$|[^$]){1,400}+)(?<! )\$(?!\w)"
    r"|\\\( ?((?:(?!\\\().){1,400}?) ?\\\)|\\\[ ?((?:(?!\\\[).){1,400}?) ?\\\]"
)
CLASSES = (TokenClass(FORMULA, _formula, "$\\"),)
