"""Reads operators, powers and subscripts."""

import re
import unicodedata
from re import Match

from omnibus_services.text.english.numbers import AMOUNT, amount
from omnibus_services.text.english.units import CURRENCY_SIGNS, UNIT
from omnibus_services.text.readings import TokenClass, after, any_of, before, word_class

COMPARISONS = {
    "<": "less than",
    ">": "greater than",
    **dict.fromkeys(("<=", "≤", "⩽"), "less than or equal to"),
    **dict.fromkeys((">=", "≥", "⩾"), "greater than or equal to"),
    **dict.fromkeys(("!=", "!==", "≠", "<>"), "not equal to"),
    "≈": "approximately",
    "≪": "much less than",
    "≫": "much greater than",
    "≡": "equivalent to",
    "∝": "proportional to",
    "∈": "in",
    "∉": "not in",
    "⊂": "a subset of",
    "⊆": "a subset of or equal to",
}
OPERATORS = {
    **dict.fromkeys(("=", "==", "==="), "equals"),
    **dict.fromkeys(("±", "+/-", "+/−"), "plus or minus"),
    "+": "plus",
    "+=": "plus equals",
    "-=": "minus equals",
    "∓": "minus or plus",
    "÷": "divided by",
    "⋅": "times",
    "∗": "times",
    "√": "the square root of",
    "∛": "the cube root of",
    "∞": "infinity",
    "π": "pi",
    "∑": "the sum of",
    "∏": "the product of",
    "∫": "the integral of",
    "∂": "partial",
    "∇": "del",
    "∆": "delta",
    "∪": "union",
    "∩": "intersect",
    "∅": "the empty set",
    "∀": "for all",
    "∃": "there exists",
    "¬": "not",
    "∧": "and",
    "∨": "or",
    "∴": "therefore",
    "∠": "angle",
    "⇒": "implies",
    "⇔": "if and only if",
}
SUPERSCRIPTS, _SUBSCRIPTS = "⁰¹²³⁴⁵⁶⁷⁸⁹", "₀₁₂₃₄₅₆₇₈₉"

_TERM_BEFORE = re.compile(rf"(?:(?<![\w'’])[^\W\d_]|\d[a-z]?|[)|{SUPERSCRIPTS}]) ?$")
_TERM_AFTER = re.compile(rf" ?(?:[-−(√]|[{CURRENCY_SIGNS}]?\.?\d|[^\W\d_](?![A-Za-z]))")
# Angle brackets around a tag, an address or a pronunciation are no comparisons.
_TAG = r"/?[A-Za-z][\w.:/@-]{0,60}+(?:(?:\|| [\w-]{1,20}=)[^<>]{0,80}| ?/)?"
_TAG_AFTER, _TAG_BEFORE = re.compile(f"{_TAG}>"), re.compile(f"<{_TAG}$")
_MENU_BEFORE, _MENU_AFTER = re.compile(r"[A-Za-z]{2} $"), re.compile(" [A-Z][A-Za-z]")
_WORD_BEFORE = re.compile(
    r"(?:(?<![A-Za-z])(?!(?:sin|cos|tan|log|mol)\W?$)[A-Za-z]{3,}[.,;:!?”\"]?|[.,;!?”\"])$"
)
_SIZE_AFTER = re.compile(
    rf" ?[\d.]+(?:(?: ?[x×] ?[\d.]+)?(?: ?{UNIT}\b|[\"″']"
    rf"|[ -](?:inch|feet|foot|grid|matrix|pixel|pan|board)))"
)
_SIZE_BEFORE = re.compile(rf"(?:\d ?{UNIT}|[\"″']|\b[Aa]n? \d+|\d{{3}}) ?$")
_DIGIT_BEFORE, _DIGIT_AFTER = re.compile(r"\d$"), re.compile(r" ?\d")
_PACK_AFTER = re.compile(r" ?[\d.]+ ?(?:k?g|m[lL]|oz|[GT]B)\b")
_RESULT_AFTER = re.compile(r" ?[\d.,]+ ?(?:[=^⁻⁰¹²³⁴-⁹]|is\b|equals)")


def power(exponent: str) -> str:
    """Read an exponent that is a number with an optional sign, or a letter."""
    sign = {"-": "minus ", "−": "minus ", "+": ""}.get(exponent[0])
    value = exponent if sign is None else exponent[1:]
    words = amount(value.lstrip("0") or "0") if value[0].isdecimal() else value
    return {"2": "squared", "3": "cubed"}.get(exponent) or f"to the power of {sign or ''}{words}"


def _comparison(match: Match[str]) -> str | None:
    sign = match[0]
    if (sign == "<" and after(match, _TAG_AFTER)) or (sign == ">" and before(match, _TAG_BEFORE)):
        return None
    if sign == ">" and before(match, _MENU_BEFORE) and after(match, _MENU_AFTER):
        return "then"
    return "is " * bool(before(match, _TERM_BEFORE)) + COMPARISONS[sign]


def _between_terms(match: Match[str], spoken: str) -> str | None:
    return spoken if after(match, _TERM_AFTER) and before(match, _TERM_BEFORE) else None


def _power_sign(match: Match[str]) -> str | None:
    if match[0].startswith("*") and not before(match, _TERM_BEFORE):
        return None
    if match[1]:
        return power(match[1])
    return "to the power of " if after(match, _TERM_AFTER) else None


def _cross(match: Match[str]) -> str:
    """A cross gives a size, as in 9 x 13 inches, or else a product."""
    is_size = after(match, _SIZE_AFTER) or (before(match, _SIZE_BEFORE) and after(match, _DIGIT_AFTER))
    is_packs = after(match, _PACK_AFTER)
    is_size = is_size or (before(match, _DIGIT_BEFORE) if match[0] == "x" else None)
    return "by" if is_size and not is_packs and not after(match, _RESULT_AFTER) else "times"


def _superscript(match: Match[str]) -> str | None:
    plain = unicodedata.normalize("NFKC", match[0])
    if plain[-1] in "+−":  # This is an ion's charge.
        return f"{amount(plain[:-1])} {'plus' if plain[-1] == '+' else 'minus'}".strip()
    if plain.isdecimal() and before(match, _WORD_BEFORE):
        return ""  # This is a footnote's mark.
    if plain.isdecimal() and match.string[match.start() - 1 : match.start()] in ("", " "):
        return amount(plain)
    return power(plain)


def _scientific(match: Match[str]) -> str:
    exponent = power(f"+{match[2]}" if match[2][0].isdecimal() else match[2])
    return f"{amount(match[1])} times ten {exponent}"


CLASSES = (
    TokenClass(re.compile(rf"(?<![A-Za-z])({AMOUNT})[eE]([-−+]?\d{{1,3}})(?!\w)"), _scientific, "0"),
    TokenClass(re.compile(rf"(?<![<>]){any_of(COMPARISONS)}(?![<>])"), _comparison, "".join(COMPARISONS)),
    TokenClass(
        re.compile(rf"(?<!=){any_of(OPERATORS)}(?![=>])"),
        lambda match: OPERATORS[match[0]],
        "".join(OPERATORS) + "a",
    ),
    TokenClass(
        re.compile(r"(?:\^|\*\*) ?(?:([-−+]?\d{1,9}(?:\.\d{1,9})?)(?!\d))?"),
        _power_sign,
        "^*",
    ),
    TokenClass(
        re.compile(rf"[²³⁴][⁻⁺](?![{SUPERSCRIPTS}])|[⁻⁺]?(?:[{SUPERSCRIPTS}]+|[ⁿˣ])|[⁻⁺]"),
        _superscript,
        f"{SUPERSCRIPTS}⁻⁺ⁿˣ",
    ),
    TokenClass(
        re.compile(f"[{_SUBSCRIPTS}]+"),
        lambda match: amount(unicodedata.normalize("NFKC", match[0])),
        _SUBSCRIPTS,
    ),
    TokenClass(re.compile(r"×|(?:(?<=[\d\"″'])x(?=-?\d)|(?<=[\dmnt\"″'] )x(?= [-$£€]?\d))"), _cross, "×a"),
    word_class(
        r"(?<=\.\d)x\b|(?<=\d)x(?= (?:[a-z]+er|more|less|as|the|speed\w*|an?|per|daily)\b|/[a-z]{3})",
        "times",
        "a",
    ),
    TokenClass(re.compile(r"[*·]"), lambda match: _between_terms(match, "times"), "*·"),
    TokenClass(
        re.compile(r"(?<= )/(?= )|(?<=\))/|/(?=\()"), lambda match: _between_terms(match, "divided by"), "/"
    ),
    word_class(r"(?<=\b[A-Za-z])_(?=(?:\d+|[ijkn])\b)", "sub", "_"),
    word_class(r"(?<![\w|])\|(?=[^| ](?:[^|]{0,12}[^| ])?\|(?!\w))", "the absolute value of ", "|"),
    word_class(r"(?<=[\w)])\|(?![\w|])", "", "|"),
    word_class(r"(?<=\b[\dn])!(?= ?= | is \d)", "factorial", "!"),
)
