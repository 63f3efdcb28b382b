"""Reads cardinals, decimals, ordinals, years and versions."""

import re
from functools import lru_cache
from re import Match

from omnibus_services.text.english.units import SCALES, UNIT_FOLLOWS, inflect
from omnibus_services.text.number_words import MAX_DIGITS, number_words
from omnibus_services.text.readings import TokenClass, after, before

# Spaces also separate the numbers of a list, so they group digits only where a list is unlikely.
_GROUPED_BY_SPACES = (
    r"(?<!\d )(?:[1-9]\d{0,2}(?=(?: \d{3}){0,4} 0\d\d)(?: \d{3}){1,5}|[1-9]\d?(?: \d{3}){2,5}"
    r"|[1-9]\d\d?(?: \d{3}){1,5}(?= (?!and |or )[a-z€]))(?!,?\d)"
)
_GROUPED = rf"(?:\d{{1,3}}(?:[,']\d{{3}})+|\d\d?(?:,\d\d){{1,7}},\d{{3}})(?!\d)|{_GROUPED_BY_SPACES}"
AMOUNT = rf"(?:(?:{_GROUPED}|\d++)(?:\.\d++)?|(?<![\w.)])\.\d++)"
ORDINAL_SUFFIX = "(?:st|nd|rd|th|ST|ND|RD|TH|ˢᵗ|ⁿᵈ|ʳᵈ|ᵗʰ)"
PLURAL_NOUN = (
    r"(?:(?!(?:is|was|has|does|as|its|his|this|plus|unless|always|perhaps|thanks)\b)[a-z]{2,}[a-rtv-z]s"
    r"|people|men|women|children|feet|staff)\b"
)
COUNTED_NOUN = re.compile(f" {PLURAL_NOUN}")
MONTHS = "January February March April May June July August September October November December".split()  # noqa: SIM905
# A number after one of these names a thing, so it counts nothing and has no unit.
LABEL = (
    r"\b(?i:seat|room|apt\.?|apartment|suite|unit|gate|row|platform|terminal|flight|route|exit|fig\.?|figure"
    r"|table|step|section|chapter|part|day|week|item|question|option|form|episode|season|lesson|model|iPhone|Pixel)"
)

_MAX_UNGROUPED_DIGITS = 9  # A longer run is a code, unless it is round.
_BEFORE_AN_EARLY_YEAR = re.compile(
    rf"\b(?:(?i:in|since|until|year|circa|c\.|AD|born|died)"
    rf"|(?:{'|'.join(MONTHS)})(?: \d\d?,)?"
    r"|(?i:battle|war|siege|treaty|conquest|revolt|plague|famine|charter|spring|summer|autumn|winter) of) $"
)
_LIFETIME = re.compile(r"(?<=[a-z] \()1\d{3} ?[-–] ?1\d{3}\)|(?<=[a-z] \(1\d{3}[-–])1\d{3}\)")
_NEVER_AFTER_A_YEAR = re.compile(
    r" (?:bytes|bits|cores|threads|tokens|pixels|samples|characters|rows|dimensions|entries|nodes)\b|-bit\b"
)
_COUNT_BEFORE = re.compile(r"\b(?i:two|three|four|five|six|both|double|pair of|rolled|rolling) $")
_OWN_NUMBER_BEFORE = re.compile(rf"(?:{LABEL}|\b(?i:aged?|page|grade|level)) $")
PACKS = re.compile(rf" ?(?:m[lL]|m?g|oz|[MG]B|W) {PLURAL_NOUN}")
_GROUPED_BY_DOTS = re.compile(r"[1-9]\d{0,2}(?:\.\d{3}){2,5}")
_ERA = re.compile(r" (?:AD|BCE?|CE)\b")
_BEFORE_A_VERSION = re.compile(
    r"(?:\b[vV]|\b(?i:version|release|section|python|ios|macos|ubuntu|linux|kernel|java|node|cuda|php) )$"
)
_BEFORE_PAIRS = re.compile(r"(?:\b(?i:room|suite|flight|form|box|port|http|error|boeing|[rg]tx) |[A-Z]{2})$")
_AFTER_A_LABEL = re.compile(f"{LABEL} $")


def cardinal(number: int) -> str:
    return number_words(number, "en", "spellout-cardinal-verbose")


def ordinal(number: int) -> str:
    return number_words(number, "en", "spellout-ordinal-verbose")


def year(number: int) -> str:
    return cardinal(number) if 2000 < number < 2010 else number_words(number, "en", "spellout-numbering-year")


def in_pairs(number: int) -> str:
    """This is how one says 1234 Elm Street, or 1080p."""
    high, low = divmod(number, 100)
    if not low:
        return f"{cardinal(high)} hundred" if high % 10 else cardinal(number)
    return f"{cardinal(high)} {'oh ' * (low < 10)}{cardinal(low)}"


def plural(words: str) -> str:
    return re.sub("x$", "xe", re.sub("y$", "ie", words)) + "s"


_DIGITS = tuple(map(cardinal, range(10)))


def digits(written: str) -> str:
    return " ".join([_DIGITS[int(digit)] for digit in written])


@lru_cache(1024)
def amount(written: str) -> str:
    """Read a match of `AMOUNT`."""
    grouped, _, fraction = written.partition(".")
    whole = grouped.replace(",", "").replace(" ", "").replace("'", "")
    limit = _MAX_UNGROUPED_DIGITS if whole == grouped and not whole.endswith("00000") else MAX_DIGITS
    is_code = not whole or len(whole) > limit or (whole[0] == "0" and whole != "0")
    words = digits(whole) if is_code else cardinal(int(whole))
    return f"{words} point {digits(fraction)}".strip() if fraction else words


def count(written: str, name: str) -> str:
    return f"{amount(written)} {inflect(name, written == '1')}"


def _version(match: Match[str]) -> str | None:
    numbers = match[0].split(".")
    if _GROUPED_BY_DOTS.fullmatch(match[0]):
        return amount(",".join(numbers))
    if len(numbers) == 2 and (len(numbers[1]) > 2 or not before(match, _BEFORE_A_VERSION)):
        return None
    return " point ".join(map(amount, numbers))


def _year(match: Match[str]) -> str | None:
    if after(match, UNIT_FOLLOWS) or after(match, _NEVER_AFTER_A_YEAR):
        return None
    number = int(match[0])
    is_year = (
        number >= 1500
        or after(match, _ERA)
        or _LIFETIME.match(match.string, match.start())
        or (before(match, _BEFORE_AN_EARLY_YEAR) and not after(match, COUNTED_NOUN))
    )
    return year(number) if is_year else None


def _numbered(match: Match[str]) -> str | None:
    is_name = before(match, _BEFORE_PAIRS) and not after(match, UNIT_FOLLOWS)
    return in_pairs(int(match[0])) if is_name else None


def _plural_number(match: Match[str]) -> str | None:
    """The s of "two 6s" and "Boeing 747s" is a plural's, but that of "two 30s clips" is for seconds."""
    number = int(match[1])
    if re.fullmatch(r"7\d7", match[1]):
        return plural(in_pairs(number))
    return (
        plural(cardinal(number)) if before(match, _COUNT_BEFORE) and not after(match, COUNTED_NOUN) else None
    )


def _first_of_two(match: Match[str]) -> str | None:
    """A space groups no digits in "age 25 300 people" or "12 500 ml bottles"."""
    is_apart = before(match, _OWN_NUMBER_BEFORE) or PACKS.match(match.string, match.end() + len(" 500"))
    return f"{amount(match[0])}," if is_apart else None


def _scaled(match: Match[str]) -> str | None:
    return None if before(match, _AFTER_A_LABEL) else f"{amount(match[1])} {SCALES[match[2].strip().lower()]}"


CLASSES = (
    TokenClass(re.compile(r"\d++(?:\.\d++)+"), _version, "0"),
    TokenClass(re.compile(r"\d{1,3}(?= [1-9]\d\d(?!\d))"), _first_of_two, "0"),
    TokenClass(re.compile(r"(\d{1,3})s\b"), _plural_number, "0"),
    TokenClass(re.compile(r"7\d7(?=-[1-9]00\b)"), lambda match: in_pairs(int(match[0])), "0"),
    TokenClass(
        re.compile(rf"(\d{{1,3}}(?:,\d{{3}}){{1,3}}|\d{{1,9}}){ORDINAL_SUFFIX}(?![A-Za-z])"),
        lambda match: ordinal(int(match[1].replace(",", ""))),
        "0",
    ),
    # A scale's letter counts only before a plural: 5m users, but 5m high and seat 12B.
    TokenClass(
        re.compile(
            rf"(?<![A-Za-z])(?![48]K)({AMOUNT})"
            r"( ?[mM](?= (?:people|users|units|viewers))"
            rf"|[kKmMB](?=\+? (?:(?:new|more|active|monthly|daily) )?{PLURAL_NOUN})"
            r"| ?[bt]n\b)"
        ),
        _scaled,
        "0",
    ),
    TokenClass(
        re.compile(r"[1-9]\d{2,3}(?=p\b|[x×]\d{3,4}\b)|(?<=\d{3}[x×])[1-9]\d{2,3}\b"),
        lambda match: in_pairs(int(match[0])),
        "0",
    ),
    TokenClass(re.compile(r"[1-9]\d{2,3}(?![.,]?\d)"), _numbered, "0"),
    TokenClass(re.compile(r"(?<=[A-Z]-)(\d{1,3})s\b"), lambda match: plural(amount(match[1])), "0"),
    TokenClass(re.compile(r"(?<![A-Za-z.])(?<!\d,)(?:1\d|20)\d\d(?![.,]?\d)"), _year, "0"),
    TokenClass(re.compile(AMOUNT), lambda match: amount(match[0]), "0."),
)
