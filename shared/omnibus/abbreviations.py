"""Tells the full stop of an abbreviation, an initial or a German ordinal from one that ends a sentence.

The language is not known here, so a word is listed only if it misleads in none of the others.
"""

import calendar
import re

_CONTEXT = 60  # No rule looks further back in its sentence.
_LONGEST_QUESTION = 200


def _ending(words: str) -> re.Pattern[str]:
    return re.compile(rf"(?<![\w°º])(?:{words})$")


# These stand before the word that they belong to.
_NEVER_LAST = _ending(
    r"Mr|Mrs|Ms|Prof|Gen|Sen|Rev|Mt|vs|e\.g|i\.e|a\.k\.a|Gov|Rep|Pres|Sgt|Capt|Lt|Col|Maj|Adm|Hon"
    r"|Hrn?|Dipl|Dipl\.-\w+|Dr\.-Ing|Dr\. (?:med|phil|jur|rer\. nat)|bzw|[Cc]a|[Vv]gl|[Gg]gf|[Ee]vtl|[Bb]spw"
    r"|[Ii]nkl|exkl|[Zz]zgl|abzgl|[Bb]zgl|sog|ehem|geb|Hl|[Zz]\.\s?[BT]|[Dd]\.\s?h|[UuVv]\.\s?a|u\.\s?U|o\.\s?g"
    r"|i\.\s?d\.\s?R|MM|Mme|Mlle|Mgr|Ste|[Cc]f|[Pp]\.\s?e[jx]|c\.-à-d|apr"
    r"|Sra|Sres|Sras|Srta|Dra|Dña|Lic|Ing|Gral|Sto|Sta|[Aa]vda|[Aa]v|Pza|Profa|Sig|Sig\.ra|[Dd]ott|[Aa]vv"
)
# These and initials may also be last, as in "Plan B." or "5 Mio.", so the next word decides.
_SELDOM_LAST = _ending(r"[A-HJ-ZÁÉ]|v|St|Ft|Sr|Fr|Pr|EE|Mio|Mrd|Tsd|[Ii]ncl|gem")
_WEEKDAY = "Mon|Tues?|Wed|Thu|Thurs?|Fri|Sat|Sun"
_BEFORE_A_NUMBER = _ending(
    r"No|[Aa]pprox|Fig|[Vv]ol|pp?|Jan|Feb|Mar|Apr|Jun|Jul|Aug|Sept?|Oct|Nov|Dec"
    rf"|Apt|Rm|[Cc]h|c|Sec|Eq|Ep|Op|para|Figs|Nos|[Ee]xt|[Ee]st|Rs|Hwy|[Tt]he no|{_WEEKDAY}"
    r"|Nr|Abs|Abb|[Aa]rt|Bd|Kap|[Tt][eé]l|Okt|Dez|Mo|Di|Mi|Do|Sa|Str|\w+str|max|mind?|rd|env|chap|janv|févr?"
    r"|avr|juil|sept|oct|nov|déc|[Pp][áa]gs?|[Nn]úm|[Aa]prox|[Cc]ap|fig|ene|feb|abr|dic|n"
)
_STARTS_A_NUMBER = re.compile(r"[\d#§$€£¥₹~±−+(]")
# Capitalised, these words begin a sentence and are no name.
_OPENER = re.compile(
    r"(?:The|Then|There|Th(?:is|at|ese|ose)|They|It|I|We|You|He|She|His|Her|My|Our|And|But|If|In|On|At|When"
    r"|What|Why|How|Now|Next|Please|Turn|Der|Die|Das|Den|Dem|Eine?|Er|Sie|Es|Ich|Wir|Ihr|Dann|Danach|Dort|Da"
    r"|Aber|Und|Doch|Im|Am|Bitte|Wer|Wie|Was|Il|Ils|Elle|Je|Nous|Vous|Ce|Puis|Ensuite|Mais"
    r"|Luego|Pero)(?![\w.-])"
)
_NEXT_WORD = re.compile(r"\w*+(.?)", re.DOTALL)
_LIST_LABEL = re.compile(r"\s*(?:\d{1,3}|[A-HJ-Z])")
_DOCTOR = _ending("Dr|DR")
_STREET_NAME = rf"(?!(?:Mount|Fort|Port|Rue|{'|'.join(calendar.month_name[1:])}) )[A-Z][a-z]+ "
_ADDRESS = _ending(rf"\d+(?:[A-Za-z]? (?:[NSEW]\.? )?(?:{_STREET_NAME}){{1,3}}|(?:st|nd|rd|th) )(?:St|Dr)")
_REST_OF_ADDRESS = re.compile(r"(?:[NS][EW]?|[EW]|Apt|Suite|Unit)\b|[#(]")
_BEFORE_A_MONTH = _ending(_WEEKDAY)
_ENGLISH_MONTH = re.compile(rf"(?:{'|'.join([*calendar.month_name[1:], *calendar.month_abbr[1:]])}|Sept)\b")
_BEFORE_A_NUMERAL, _NUMERAL = _ending("[Vv]ol|[Cc]h|[Cc]h?ap|Kap|Bd|s"), re.compile(r"[IVX]+\b")
_LETTER = _ending("[a-z]")
_SECOND_PART = re.compile(r"(?:[A-Z]|Chr)\.")  # As in "z. B." and "v. Chr.".
_NUMBER = _ending(r"(?<!\d[.,:])\d{1,3}|\d\d?\.\d\d?|I[IV]|III")
# A German ordinal is known by the article before it, or by the noun after it.
_AFTER_AN_ARTICLE = _ending(
    r"(?:(?i:(?<!\bI )am|im|vom|zum|zur|beim|als|ins|ans|de[mnrs]|die|das|(?:jede|diese)[mnrs]?"
    r"|(?:[dkms]?ein|ihr|unser)(?:e[mnrs]?)?)\s|\d\.(?:\s(?:und|bis|oder)\s|\s?[-–/]\s?))[\d.]+"
)
_ORDINAL_NOUN = re.compile(
    r"(?:Januar|Jänner|Februar|März|Mai|Juni|Juli|Oktober|Dezember|Jahrhunderts?|Weltkrieg\w*|Platz"
    r"|Etage|Klasse|Liga|Bundesliga|Auflage|Quartal|Halbjahr|Geburtstag|Spieltag|OG|FC)\b"
    r"|(?:Jan|Feb|Aug|Sept?|Okt|Nov|Dez|Jh)\."
)
_ENGLISH_MONTH_TOO = re.compile(r"(?:April|August|September|November)\b")
_AFTER_AN_ENGLISH_WORD = re.compile(r"\b(?!(?:ab|bis|seit|und|ist|oder)\s)[a-z]+\s\d+$")
_DAY, _MONTH = _ending(r"\d\d?"), re.compile(r"\d\d?\.")
_DAY_AND_MONTH = _ending(r"\d\d?\. \d\d?")
_DOUBTFUL = re.compile(
    "|".join(
        ending.pattern
        for ending in (_SELDOM_LAST, _DOCTOR, _LETTER, _NUMBER, _BEFORE_A_MONTH, _BEFORE_A_NUMERAL)
    )
)
_QUESTION = re.compile(r"""(?<![^.!?\n])([^.!?\n]++)\?["”]?\s++["“]?No$""")
_QUESTION_WORD = re.compile(r"(?i)\b(?:wh(?:o|om|ose|at|ich|ere|en|y)|how)\b")


def continues_sentence(text: str, start: int, stop: int, after: str, complete: bool) -> bool | None:
    """Return whether the sentence that begins at `start` goes on after the full stop at `stop`.

    `after` is the text from the next word on. If the answer depends on that word, and it may still grow
    because the text is not `complete`, the answer is None.
    """
    before = text[max(start, stop - _CONTEXT) : stop]
    if (
        after[0].islower()
        or after[0] in ":;"
        or _NEVER_LAST.search(before)
        or _LIST_LABEL.fullmatch(text, start, stop)
    ):
        return True
    if _STARTS_A_NUMBER.match(after) and _BEFORE_A_NUMBER.search(before):
        return not _answers_a_question(text[max(0, stop - _LONGEST_QUESTION) : stop])
    if _DOCTOR.search(before) and not _ADDRESS.search(before):
        return True
    if not _DOUBTFUL.search(before):
        return False
    if not complete and (word := _NEXT_WORD.match(after)) and not word[1]:
        return None
    if _BEFORE_A_NUMERAL.search(before):
        return bool(_NUMERAL.match(after) and not after.startswith(("I ", "I'", "I’")))
    return not _OPENER.match(after) and _belongs_to_next_word(before, after)


def _belongs_to_next_word(before: str, after: str) -> bool:
    if _NUMBER.search(before):
        return _is_ordinal(before, after)
    if _BEFORE_A_MONTH.search(before):
        return bool(_ENGLISH_MONTH.match(after))
    if not _SELDOM_LAST.search(before) and _LETTER.search(before):
        return bool(_SECOND_PART.match(after))
    if before.endswith("St") and _ADDRESS.search(before):
        return bool(_REST_OF_ADDRESS.match(after))
    return True


def _is_ordinal(before: str, after: str) -> bool:
    if after[0].isdigit():  # This may be a date with spaces, such as "3. 10. 1990".
        return bool(_DAY_AND_MONTH.search(before) or (_DAY.search(before) and _MONTH.match(after)))
    if _ENGLISH_MONTH_TOO.match(after) and not _AFTER_AN_ENGLISH_WORD.search(before):
        return True
    return bool(_AFTER_AN_ARTICLE.search(before) or _ORDINAL_NOUN.match(after))


def _answers_a_question(before: str) -> bool:
    """After "Locked?" the word "No." is the answer, but after "Which bus?" it stands for "number"."""
    question = _QUESTION.search(before) if before.endswith("No") else None
    return bool(question and not _QUESTION_WORD.search(question[1]))
