"""Respells the few words of these readings that espeak-ng would mispronounce."""

import re
from collections.abc import Sequence
from itertools import zip_longest

from omnibus_services.text.readings import Reading

_LOOK_AHEAD = 12
_RULES = {
    "de": [(r"(?<=Kilo|Mega|Giga|Tera)byte", "-Byte"), (r"(?<=[Aa]mp)ere", "eer")],
    "es": [(r"(?<=kilo|mega|giga|tera)byte", "bait")],
    "fr": [
        # The t of "vingt" is silent in 81 to 99, but it is heard before a vowel, and so is that of "cent".
        (r"(?<=quatre-)vingt(?=-)", "vin"),
        (r"\bvingt(?=\s+heures\b)", "vinte"),
        (r"(?<!pour )\bcent(?=\s+(?:ans|euros|heures)\b)", "cente"),
        (r"\bplus\b", "plusse"),  # Its s is heard in a sum.
    ],
}


def respell_for_espeak(text: str, readings: Sequence[Reading], language: str) -> list[Reading]:
    respelt = []
    for (start, end, spoken), following in zip_longest(readings, readings[1:]):
        is_adjacent = following and following.start <= end + 1
        next_words = following.spoken if is_adjacent else text[end : end + _LOOK_AHEAD]
        # A rule may look at the next words, which follow a line break here, but it changes only this reading.
        for pattern, spelling in _RULES.get(language, ()):
            spoken = re.sub(pattern, spelling, f"{spoken}\n{next_words}").partition("\n")[0]
        respelt.append(Reading(start, end, spoken))
    return respelt
