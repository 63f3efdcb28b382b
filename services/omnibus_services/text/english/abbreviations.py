"""Writes out abbreviations."""

import re
from re import Match

from omnibus_services.text.english.numbers import AMOUNT, PLURAL_NOUN, amount
from omnibus_services.text.english.units import MINIMUM
from omnibus_services.text.readings import Reading, TokenClass, after, any_of, before, parts, word_class


def _pairs(rows: str) -> dict[str, str]:
    return dict(entry.strip().split(" ", 1) for entry in rows.split(";"))


# These need no full stop.
_ANYWHERE = _pairs(
    """Mr Mister; Mrs Missus; Ms Miz; Prof Professor; Mt Mount; Jr Junior; Sr Senior; Sgt Sergeant;
    Capt Captain; Lt Lieutenant; Inc Incorporated; Ltd Limited; Corp Corporation; Bros Brothers;
    Dept Department; dept department; govt government; Apt Apartment; etc et cetera; vs versus; Vs versus;
    approx approximately; Approx approximately; avg average; Avg average; misc miscellaneous;
    appt appointment; qty quantity; Qty quantity; e.g for example; E.g for example; i.e that is; I.e that is;
    a.k.a also known as; Ph.D PhD; w/ with; w/o without; N/A not applicable; n/a not applicable"""
)
_WITH_A_STOP = _pairs(
    "cf compare; incl including; excl excluding; esp especially; Univ University; Tel telephone"
)
_BEFORE_A_NAME = _pairs(
    """Gen General; Sen Senator; Rep Representative; Gov Governor; Pres President; Rev Reverend; Col Colonel;
    Maj Major; Adm Admiral; Hon Honorable; Fr Father; Ft Fort; v versus"""
)
_BEFORE_A_NUMBER = _pairs(
    """vol volume; Vol volume; p page; pp pages; fig figure; Fig Figure; Figs Figures; ch chapter;
    Ch Chapter; Sec Section; Art Article; Eq Equation; Ep Episode; Op Opus; para paragraph; ext extension;
    Ext extension; Ste Suite; Rm Room; Nos numbers; c circa; ca circa; est established; Est Established;
    max maximum; min minimum"""
)
_NEW_SENTENCE = re.compile(r" (?:Then|The|There|This|It|We|You|He|She|They|But)\b")
_MAY_END_A_SENTENCE = ("etc", "Jr", "Sr", "Inc", "Ltd", "Corp", "Ph.D")

# "No." is an answer if it opens a sentence and the number counts something: "No. 4 keys are missing."
_OPENS = re.compile(r"(?:^|[.?!:] |[\"“‘]|\b(?:said|says|answered|replied),? )$")
_COUNTS = re.compile(
    rf" (?:[a-z]+(?<!\bis)(?<!\bwas)(?<!\bhas)(?<!\bin)(?<!\bon)(?<!\bthe) )?"
    rf"{PLURAL_NOUN}(?! (?:the|an?|his|her|its|their)\b)"
    r"| (?:of|more|out of|are|were|percent|is (?:enough|too|plenty))\b|%"
)


def _expand(table: dict[str, str], ending: str) -> TokenClass:
    def verbalize(match: Match[str]) -> str:
        written = match[1] if match[1] in table else match[1].title()
        ends = written in _MAY_END_A_SENTENCE and match[0].endswith(".") and after(match, _NEW_SENTENCE)
        return table[written] + "." * bool(ends)

    names = any_of([*table, *({"MR", "MRS"} if "Mrs" in table else ())])
    return TokenClass(re.compile(rf"(?<![\w./'’])({names}){ending}"), verbalize, "Aa")


def _answer(match: Match[str]) -> list[Reading] | None:
    if before(match, _OPENS) and after(match, _COUNTS):
        return parts(match, number=amount(match["number"]).capitalize())
    return None


CLASSES = (
    _expand(_ANYWHERE, r"(?:(?<=/)(?!\w/)|(?![\w/]|\.[a-z])\.?|\.(?=[A-Z]))"),
    _expand(_WITH_A_STOP, r"\.(?!\w)"),
    word_class(r"Co\.(?!\w| [A-Z][a-z])", "Company", "A"),
    _expand(_BEFORE_A_NAME, r"\.(?= [A-Z])"),
    _expand(_BEFORE_A_NUMBER, r"\.(?= ?\d| [IVX]+\b)"),
    word_class(MINIMUM, "minimum", "a"),
    TokenClass(re.compile(rf"No\. (?P<number>{AMOUNT})"), _answer, "A"),
    word_class(r"(?:No|NO|(?<!said )(?<!is )(?<!or )no)\.(?= ?\d)", "number", "Aa"),
    word_class(r"v(?=\d+(?:\.\d|\b))(?<![\w/]v)", "version", "a"),
)
