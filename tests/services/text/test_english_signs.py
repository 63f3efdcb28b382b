"""No sign that carries meaning vanishes from English, whatever stands around it. The cases are seeded."""

import random
import re
from collections.abc import Iterator

import pytest

from omnibus_services.text.characters import read_sentence
from omnibus_services.text.english.speller import CLASSES, spell_english
from omnibus_services.text.readings import apply_readings
from omnibus_services.text.words import split_words

# Each sign has words of which one must be heard. No frame or operand below has any of them.
BEFORE = {
    **dict.fromkeys("-–−", "minus"),
    "+": "plus",
    "±": "plus or minus",
    "~": "about",
    "<": "less than",
    ">": "greater than",
    "≤": "less than or equal",
    "≥": "greater than or equal",
    "≈": "approximately",
    "√": "square root",
}
BETWEEN = {
    **{sign: words for sign, words in BEFORE.items() if sign not in "-–~√"},
    **dict.fromkeys("×*", "times|by"),
    "=": "equals",
    "≠": "not equal",
    "!=": "not equal",
    "<=": "less than or equal",
    ">=": "greater than or equal",
    "÷": "divided by",
    "^": "power|squared|cubed",
    "–": "minus|to",
    "→": "to",
    "&": "and",
    "@": "at",
}
AFTER = {
    "%": "percent",
    "‰": "per mille",
    "°": "degree",
    "°C": "Celsius",
    " °F": "Fahrenheit",
    "²": "squared",
}
AFTER |= {"⁻⁴": "minus four", "½": "half", "+": "plus", " €": "euro|cent", "¢": "cent", "″": "inch"}
CURRENCIES = {"$": "dollar|cent", "€": "euro|cent", "£": "pound|pen", "¥": "yen|sen", "₹": "rupee|pais"}
FRAMES = ["{}", "{}.", "It was {} then.", "We saw ({}), yes!", "Result: {}, okay?", "“{}”", "In 2020, {} 😀"]


def operand(generator: random.Random) -> str:
    number = generator.randrange(1, 10 ** generator.randint(1, 6))
    return generator.choice([f"{number}", f"{number:,}", f"{number}.{generator.randint(1, 99)}"])


def signed_sentences(count: int) -> Iterator[tuple[str, str]]:
    generator = random.Random(0)
    for _ in range(count):
        left, right, space = operand(generator), operand(generator), generator.choice(["", " "])
        unit = generator.choice(["", "", " kg", "%", " people", "°C"])
        currency = generator.choice(["", "", "$", "€"])
        signs, template = generator.choice(
            [
                (BEFORE, f"{{}}{currency}{right}{unit * (not currency)}"),
                (BETWEEN, f"{left}{space}{{}}{space}{right}{unit}"),
                (BETWEEN, f"{left} {{}} {right} = {left}"),
                ({"-": "minus", "–": "minus"}, f"{left} {generator.choice('+×=<÷')}{space}{{}}{right}{unit}"),
                ({"-": "minus|to"}, f"{currency}{left} {{}} {currency}{right}"),
                (AFTER, f"{left}{{}}"),
                (CURRENCIES, f"{{}}{space}{right}"),
            ]
        )
        sign = generator.choice(list(signs))
        yield generator.choice(FRAMES).format(template.format(sign)), signs[sign]


def sentences_that_lose_a_sign(classes, count: int) -> list[str]:
    return [
        written
        for written, words in signed_sentences(count)
        if not re.search(rf"\b(?:{words})", apply_readings(written, read_sentence(written, classes)))
    ]


def test_no_sign_vanishes():
    assert sentences_that_lose_a_sign(CLASSES, 5000) == []


@pytest.mark.parametrize("sign", "–<×%£²")
def test_the_property_fails_without_the_classes_of_a_sign(sign):
    lost = sentences_that_lose_a_sign([each for each in CLASSES if sign not in each.starts], 500)
    assert any(sign in written for written in lost)


SIGNS = "½²⁻₂٣-–−+/:.,$€%°'\"()[]{}^*<>=#&@_|😀ʼﬁ\u00ad"
WORDS = r"0 1 2 12 05 911 1984 000 1,000 3.5 x a A I IV No. St. Dr. Jan May pm km m s e T th US THE call PIN"
PIECES = [*SIGNS, *WORDS.split(), "www.", ".com", r"\frac", r"\(", r"\)", *" " * 25]


def jumbles(count: int) -> Iterator[str]:
    generator = random.Random(1)
    for _ in range(count):
        yield " ".join("".join(generator.choices(PIECES, k=generator.randint(1, 12))).split())


def test_any_text_gets_ordered_readings_that_leave_no_digit():
    for written in jumbles(5000):
        readings = spell_english(written)
        edges = [0, *(edge for start, end, _ in readings for edge in (start, end)), len(written)]
        assert edges == sorted(edges), written
        words = split_words(written, readings)
        assert "".join(word.written for word in words) == written
        assert not re.search(r"[\d½²₂]", "".join(word.spoken for word in words)), written


def test_a_class_lists_every_character_that_it_starts_with():
    unlisted = [each._replace(starts="") for each in CLASSES]
    for written in [*jumbles(1500), *(written for written, _ in signed_sentences(500))]:
        assert read_sentence(written, unlisted) == read_sentence(written, CLASSES), written
