"""The table that describes a language to the shared token classes."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

from omnibus_services.text.readings import TokenClass

# These are CLDR's rule sets, without their prefix `spellout-`.
ALONE, MASCULINE, FEMININE = "numbering", "cardinal-masculine", "cardinal-feminine"
MASCULINE_ORDINAL, FEMININE_ORDINAL = "ordinal-masculine", "ordinal-feminine"

# An abbreviation's pattern may end in one of these.
BEFORE_A_NUMBER, BEFORE_A_NAME = r"(?=\s?\d)", r"(?=\s[A-ZÀ-Ý])"


class Form(NamedTuple):
    """A number takes this rule set between words that match `before` and `noun`."""

    ruleset: str
    before: str = ""
    noun: str = ""


class Noun(NamedTuple):
    singular: str
    plural: str


class Currency(NamedTuple):
    unit: Noun
    subunit: Noun


@dataclass(frozen=True, eq=False, kw_only=True)
class Language:
    """Fields whose names end in `_before` or `_after` are patterns for the words next to a number."""

    code: str
    # The first form that fits gives a number its gender and case.
    cardinals: Sequence[Form]
    ordinals: Sequence[Form]
    ordinal_stem: str = MASCULINE_ORDINAL  # Templates and denominators add their endings to this rule set.
    # Each written ending, as a pattern, has its rule set. None leaves the choice to `ordinals`.
    ordinal_endings: Mapping[str, str | None] = field(default_factory=dict)
    article_before: str = "(?!)"  # After these, a Roman numeral is an ordinal.
    ordinal_after: str = "(?!)"  # Before these, a sentence's opening "3." is no list number.
    list_number: str = "{}"
    suffixes: str = "(?!)"  # These join a number in one word.
    # A rule set's words get this substitution. The key "" stands for every rule set.
    corrections: Mapping[str, tuple[str, str]] = field(default_factory=dict)
    plural_after: str = ""  # Any number but 1 counts only such a word.
    noun_after: str  # This is a word that a number may count.

    comma: str
    point: str
    decimals_as_number: int  # Up to this many decimals are read as one number, and more as digits.
    signs: Mapping[str, str]
    to: str  # This is the word of a range, and `between` has the words after which it is "and".
    between: tuple[str, str]
    score: str
    out_of: str
    over: str = ""  # This replaces `out_of` if the first number is the larger, as in 120/80.
    per: str
    powers: Mapping[str, str]  # The key "" has the words before any other exponent.

    units: Mapping[str, str | Noun]  # These add to the shared symbols. A string is CLDR's name for a unit.
    currencies: Mapping[str, Currency]  # The keys are patterns, as are those of `scales`.
    with_cents: str
    scales: Mapping[str, Noun]
    of: tuple[str, str] = ("", "")  # This joins millions to a noun, before a consonant and before a vowel.

    halves: Mapping[str, str]  # The keys are rule sets.
    and_a_half: tuple[str, str]  # These are the masculine and feminine templates.
    denominators: Mapping[int, Noun]
    denominator_endings: tuple[str, str] = ("", "s")  # These make any other denominator from its ordinal.
    conjunction: str

    date: str  # This joins the day, the month and the year.
    dotted_ordinals: bool = False  # Ordinals are written as "3.", and every day is one.
    first_day: str = ""  # Where days are cardinals, this is the word for the first.
    date_before: str
    years: str = ALONE  # This is the rule set of a year.
    year_before: str
    counted_after: str  # Before these, four digits are no year, unless `year_before` says so.
    hours: str = FEMININE  # These two are rule sets.
    minutes: str = ALONE
    time: str  # In these three templates, `hours` has the noun and `hour` has not.
    full_hour: str
    duration: str
    time_before: str
    time_after: str
    hours_after: str = "(?!)"  # Before these, 2:30 is a duration.

    code_before: str
    phone_before: str
    phone_pairs: bool = False
    label_before: str  # After these, a number counts nothing, and a Roman numeral is a cardinal.
    kings: str
    queens: str
    regnal_ordinals: int  # Up to here a monarch's number is an ordinal.
    # Where that ordinal has an article, each pattern before the name gives a king's and a queen's template.
    regnal_templates: Mapping[str, tuple[str, str]] = field(default_factory=dict)
    # In these patterns a full stop stands for itself, and a space may be left out.
    abbreviations: Mapping[str, str]


def bind_classes(
    language: Language, rows: Iterable[tuple[str, Callable[[Language, re.Match[str]], str | None], str]]
) -> list[TokenClass]:
    """Make a class of each pattern, the function that reads it, and the characters that it starts with."""
    return [
        TokenClass(re.compile(pattern), partial(read, language), starts) for pattern, read, starts in rows
    ]


def regular(singular: str) -> Noun:
    return Noun(singular, f"{singular}s")
