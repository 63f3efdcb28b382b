"""Builds the token classes of a language from its table."""

import re
from functools import cache

from omnibus_services.text.european.amounts import Amounts
from omnibus_services.text.european.codes import code_classes
from omnibus_services.text.european.dates import date_classes
from omnibus_services.text.european.french import FRENCH
from omnibus_services.text.european.german import GERMAN
from omnibus_services.text.european.italian import ITALIAN
from omnibus_services.text.european.language import Language
from omnibus_services.text.european.numerals import STOP
from omnibus_services.text.european.ordinals import ordinal_classes
from omnibus_services.text.european.portuguese import PORTUGUESE
from omnibus_services.text.european.signs import sign_classes
from omnibus_services.text.european.spanish import SPANISH
from omnibus_services.text.readings import TokenClass

LANGUAGES = {language.code: language for language in (GERMAN, FRENCH, SPANISH, ITALIAN, PORTUGUESE)}


@cache
def european_classes(code: str) -> list[TokenClass]:
    language = LANGUAGES[code]
    return [
        _abbreviation_class(language),
        *date_classes(language),
        *code_classes(language),
        *sign_classes(language),
        *ordinal_classes(language),
        *Amounts(language).token_classes(),
    ]


def _abbreviation_class(language: Language) -> TokenClass:
    expansions = list(language.abbreviations.values())
    patterns = [key.replace(" ", r"\s?").replace(".", STOP) for key in language.abbreviations]
    # An abbreviation may open a sentence, and so have a capital.
    patterns = [re.sub("^[a-zé]", lambda first: f"[{first[0]}{first[0].upper()}]", each) for each in patterns]
    choices = "|".join(f"(?P<_{index}>{pattern})" for index, pattern in enumerate(patterns))

    def expand(match: re.Match[str]) -> str:
        assert match.lastgroup
        words = expansions[int(match.lastgroup[1:])].format_map(match.groupdict())
        return words if match.start() else words[0].upper() + words[1:]

    return TokenClass(re.compile(rf"(?:{choices})(?:(?<![^\W\dºª])|(?![^\W\d]))"), expand, "aA")
