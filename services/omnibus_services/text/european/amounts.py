"""Reads numbers and fractions, with the units, currencies and scales that go with them."""

import re
import unicodedata
from collections.abc import Mapping
from decimal import Decimal
from typing import TypeVar

from babel import Locale

from omnibus_services.text.european.language import ALONE, FEMININE, MASCULINE, Currency, Language, Noun
from omnibus_services.text.european.numerals import (
    NUMBER,
    STOP,
    choose,
    ends_with,
    number,
    spell,
    split_number,
    starts_with,
    text_after,
    text_before,
)
from omnibus_services.text.readings import Reading, TokenClass, any_of, parts
from omnibus_services.text.unit_names import SHORT_UNITS, UNIVERSAL_UNITS, quantity_phrase

_Value = TypeVar("_Value")
_VULGAR = "½⅓⅔¼¾⅕⅖⅗⅘⅙⅚⅐⅛⅜⅝⅞⅑⅒"
_ONE, _MANY = "1", "5"  # These amounts give a noun's singular and plural.
_MILLIONS = re.compile(r"[1-9]0*(\D?)000(?:\1)000$")  # These are nouns, as in "un million d'euros".
_LONE_UNIT = r"(?:°[CF]|km/h|[kc]?m²|c?m³|kWh|k[gm])(?!\w)|[€$£¥₹%‰°℃℉]"
_VOWEL = r"[aeéiouh]\w*"


def _look_up(table: Mapping[str, _Value], written: str | None) -> _Value | None:
    return next((table[key] for key in table if re.fullmatch(key, written)), None) if written else None


class Amounts:
    def __init__(self, language: Language) -> None:
        self._language = language
        self._units = UNIVERSAL_UNITS | SHORT_UNITS | dict(language.units)
        self._plural_form = Locale.parse(language.code).plural_form

    def token_classes(self) -> list[TokenClass]:
        language = self._language
        dotted = any_of(symbol[:-1] for symbol in self._units if symbol.endswith("."))
        plain = any_of(symbol for symbol in self._units if not symbol.endswith("."))
        # A letter before an apostrophe or a hyphen is part of a word, and 12A is a seat.
        symbol = rf"{dotted}{STOP}|(?![A-Za-z](?:['’]|-[^\W\d]))(?!(?<=\d)A){plain}"
        currency = "|".join(language.currencies)
        end = r"(?:(?<![^\W\d])|(?![^\W²³])|(?<=\dm)(?=\d\d\b))"
        unit = rf"(?:\s?(?P<unit>(?:{currency}){end}|(?:{symbol}){end}))?"
        # One letter is a scale only before a currency, and only an abbreviation has a full stop.
        scales = rf"(?![A-Za-z](?![A-Za-z])(?!\s?[€$£]))(?:{'|'.join(language.scales)})"
        scale = rf"(?:\s?(?P<scale>{scales})(?![^\W\d])(?:(?<!\w{{5}}){STOP})?)?"
        rate = rf"(?:\s?(?P<slash>/)\s?(?:(?P<per>{symbol}){end}|(?=[^\W\d]|100\s?(?:km|g|ml)\b)))?"
        fraction = (
            rf"(?:(?P<whole>\d{{1,3}})(?:\s?(?=[{_VULGAR}])|\s))?"
            rf"(?P<fraction>[{_VULGAR}]|(?<![\d/])[1-9][/⁄](?:[2-9]|(?<=1/)10{{1,3}})(?![,./]?\d))"
        )
        amount = rf"(?P<number>{NUMBER})(?:[,.][-–]{{1,2}}(?!\d))?{scale}"
        sign = rf"(?P<sign>{currency})(?<![a-z])\s?(?P<minus>[-−–])?"
        with_sign = rf"{sign}{amount}(?:\s?(?P<unit>{currency}){end})?{rate}"
        return [
            TokenClass(re.compile(rf"(?P<number>{fraction}){unit}"), self._fraction, f"0{_VULGAR}"),
            TokenClass(re.compile(rf"(?P<digits>\d{{1,4}})(?P<suffix>{language.suffixes})"), self._word, "0"),
            TokenClass(re.compile(rf"{amount}{unit}(?(unit){rate})"), self._amount, "0"),
            TokenClass(re.compile(with_sign), self._amount_after_its_sign, "A€$£¥₹"),
            TokenClass(re.compile(rf"(?P<slash>/)(?P<per>{symbol}){end}"), self._lone_rate, "/"),
            TokenClass(re.compile(_LONE_UNIT), self._lone_unit, "a€$£¥₹%‰°℃℉"),
        ]

    def _name(self, written: str, amount: str) -> str:
        """Name the unit or currency in the number that suits a decimal amount."""
        currency = _look_up(self._language.currencies, written)
        unit = currency.unit if currency else self._units.get(written) or self._units[f"{written}."]
        if isinstance(unit, Noun):
            return self._inflect(unit, amount)
        return quantity_phrase(amount, unit, self._language.code).replace("{}", "").strip()

    def _inflect(self, noun: Noun, amount: str) -> str:
        return noun.singular if self._plural_form(Decimal(amount)) == "one" else noun.plural

    def _of(self, noun: str) -> str:
        return self._language.of[starts_with(noun, _VOWEL)] + noun

    def _agreeing(self, match: re.Match[str], noun: str | None) -> str:
        """Choose the rule set for a number before its unit, or else before the sentence's next word."""
        language, before = self._language, text_before(match)
        if noun is None:
            if language.hours == FEMININE and len(match[0]) <= 2 and ends_with(before, language.time_before):
                return FEMININE
            noun, is_plural = text_after(match), match[0].isdecimal() and match[0] != "1"
            if not starts_with(noun, language.noun_after) or ends_with(before, language.label_before):
                return ALONE
            if is_plural and not starts_with(noun, language.plural_after):
                return ALONE
        return choose(language.cardinals, before, noun)

    def _amount(self, match: re.Match[str]) -> list[Reading] | str:
        if not match["unit"] and not match["scale"]:
            return self._year(match) or self._bare_number(match)
        spoken, rest = self._read(match, match["number"], match["unit"])
        if not rest:
            return spoken
        start = match.start("scale" if match["scale"] else "unit")
        space = match.string[start - 1].isspace()
        return [Reading(match.start(), start - space, spoken), Reading(start, match.end(), rest)]

    def _bare_number(self, match: re.Match[str]) -> list[Reading] | str:
        language, written, ruleset = self._language, match["number"], self._agreeing(match, None)
        spoken = number(language, written, ruleset)
        if language.of[0] and ruleset != ALONE and _MILLIONS.search(written):
            of = language.of[starts_with(text_after(match), _VOWEL)]
            return [Reading(match.start(), match.end() + 1, f"{spoken} {of}")]
        return spoken

    def _amount_after_its_sign(self, match: re.Match[str]) -> str:
        written = match["number"]
        if match["sign"].endswith("$") and re.fullmatch(r"[1-9]\d{0,2},\d{3}", written):
            written = written.replace(",", "")
        # In "$500 pesos" the word tells which currency the sign stands for.
        words = self._read(match, written, match["unit"] or match["sign"])
        return " ".join(filter(None, [match["minus"] and self._language.signs["−"], *words]))

    def _read(self, match: re.Match[str], written: str, unit: str | None) -> tuple[str, str]:
        """Return the words of the number and those after it. A price with cents is all in the first."""
        language = self._language
        whole, _, decimals = split_number(written)
        amount = f"{whole[-15:]}.{decimals[:6]}".rstrip(".")
        scale, currency = _look_up(language.scales, match["scale"]), _look_up(language.currencies, unit)
        rate = [language.per] if match["slash"] else []
        rate += [self._name(match["per"], _ONE)] if match["per"] else []
        if currency and not scale and len(decimals) == 2:
            return " ".join([self._price(match, whole, int(decimals), currency), *rate]), ""
        nouns = [self._inflect(scale, amount)] if scale else []
        if unit:
            name = self._name(unit, _MANY if scale else amount)
            is_noun = scale.singular != scale.plural if scale else _MILLIONS.search(written)
            nouns.append(self._of(name) if is_noun else name)
        return number(language, written, self._agreeing(match, nouns[0])), " ".join([*nouns, *rate])

    def _year(self, match: re.Match[str]) -> str | None:
        """A year agrees with no noun, and German counts it in hundreds."""
        language, written = self._language, match["number"]
        if not re.fullmatch(r"1[1-9]\d\d|20\d\d", written):
            return None
        counts = starts_with(text_after(match), language.counted_after)
        if counts and not ends_with(text_before(match), language.year_before):
            return None
        return spell(language, int(written), language.years)

    def _price(self, match: re.Match[str], whole: str, cents: int, currency: Currency) -> str:
        def counted(count: str, noun: Noun) -> str:
            name = self._inflect(noun, count[-15:])
            return f"{number(self._language, count, self._agreeing(match, name))} {name}"

        if not cents:
            return counted(whole, currency.unit)
        with_subunit = counted(str(cents), currency.subunit)
        if not whole.strip("0"):
            return with_subunit
        return self._language.with_cents.format(
            whole=counted(whole, currency.unit), cents=spell(self._language, cents), with_subunit=with_subunit
        )

    def _fraction(self, match: re.Match[str]) -> str | None:
        language, unit = self._language, match["unit"]
        top, bottom = map(int, re.split("[/⁄]", unicodedata.normalize("NFKC", match["fraction"])))
        if top >= bottom:
            return None
        whole = match["whole"]
        name = self._name(unit, whole or _ONE) if unit else None
        ruleset = self._agreeing(match, name)
        if bottom == 2 and whole:
            template = language.and_a_half[ruleset == FEMININE]
            words = template.format(
                whole=spell(language, int(whole), ruleset),
                stem=spell(language, int(whole), MASCULINE),
                unit=name or "",
                units=self._name(unit, _MANY) if unit else "",
            )
            return " ".join(words.split())
        if bottom == 2:
            return f"{language.halves[ruleset]} {name or ''}".strip()
        ordinal = spell(language, bottom, language.ordinal_stem)
        endings = language.denominator_endings
        part = language.denominators.get(bottom, Noun(ordinal + endings[0], ordinal + endings[1]))
        spoken = f"{spell(language, top, MASCULINE)} {part.singular if top == 1 else part.plural}"
        if whole:
            count = spell(language, int(whole), ruleset)
            return f"{count} {language.conjunction} {spoken} {name or ''}".strip()
        if name:
            return f"{spoken} {self._of(name)}"
        return spoken if ruleset == ALONE else f"{spoken} {language.of[0]}".strip()

    def _word(self, match: re.Match[str]) -> str:
        """Join a number and its suffix, as in the German "80er" and "3-mal"."""
        language, count = self._language, int(match["digits"])
        words = spell(language, count, language.years if count > 1000 else MASCULINE)
        return words + re.sub("[- ]", "", match["suffix"]).replace("%", "prozent")

    def _lone_rate(self, match: re.Match[str]) -> list[Reading] | None:
        if len(match["per"]) == 1 or not text_before(match)[-1:].isalpha():
            return None
        return parts(match, slash=self._language.per, per=self._name(match["per"], _ONE))

    def _lone_unit(self, match: re.Match[str]) -> str:
        return self._name(match[0], _ONE if ends_with(text_before(match), self._language.per) else _MANY)
