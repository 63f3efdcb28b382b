"""Tells words in capitals from initialisms, and the letter A from the article.

A token that is to be spelt gets a reading in capitals, even if that changes nothing. See `for_espeak`.
"""

import re
from re import Match

from omnibus_services.text.readings import TokenClass, after, before

# These are spelt although they have a vowel. One without a vowel needs no entry.
_INITIALISMS = frozenset(
    """ABC AC ACL ACLU AD ADHD AGI AI AMA AMD AOL API APR APY ATM AWS BMI CEO CFO CIA CIO CLI COO CPA CPI CPU
    CTO DEA DEI DIY DNA DOI DOJ EDT EKG EPA EPS ER ESA ESG ESPN EST ETA ETF EU EV FAA FAQ FBI FDA FYI GOP GPA
    GPU HBO HDMI HIV IBM ICU ID IDE IEA IMF IMO IOC IOU IP IPA IPO IQ IRA IRS ISBN ISP ISS LA MBA MIT MRI NBA
    NCAA NGO NIH NSA NYC NYPD NYSE NYU OECD OS OTP PTO RNA ROI RSA SEC SEO SOS SUV UAE UCLA UEA UFC UFO UI
    UK UN UPS URI URL USA USB USD USPS USSR UTC UV UX VIP""".split()  # noqa: SIM905
)
# In a text in capitals these are words, unless an article shows that they are not.
_ALSO_WORDS = frozenset(("US", "IT", "WHO", "AD", "UPS", "SAT", "LED"))
_COMMON_WORDS = frozenset(
    """THE AND ARE WAS WERE IS BE NOT YOU YOUR MY ME WE HE SHE THEY THIS THAT TO OF FOR ON IN AT WITH DO DON'T
    NO SO GO GET STOP NOW HELP HAVE HAS WILL CAN WHAT WHY HOW ALL OUT UP AM LET BUT""".split()  # noqa: SIM905
)
_CAPITALS = r"[A-Z]+(?:['’][A-Z]{1,2})?"
_GAP = r"[\d\W]{1,8}"
_CAPITALS_BEFORE = re.compile(rf"(?<![\w'’])(?:{_CAPITALS}{_GAP})+$")
_CAPITALS_AFTER = re.compile(rf"(?:{_GAP}{_CAPITALS}(?![\w'’])){{1,6}}")
_ARTICLE_BEFORE = re.compile(r"\b(?i:the|an|our|your|their) $")
_LONG_WORD = 6

_LETTERED = (
    "plan|vitamin|option|type|grade|class|group|team|section|part|exhibit|appendix|annex|figure|table|point"
    "|model|series|serie|hepatitis|influenza|gate|terminal|row|block|building|column|side|letter|answer|choice"
)
_LETTERED_BEFORE = re.compile(rf"\b(?i:{_LETTERED})s? $")
# In a title these are verbs if a singular noun follows: How To Plan A Wedding.
_VERB_AND_ARTICLE = re.compile(
    r"(?:(?<=Plan )|(?<=Answer )|(?<=Building )|(?<=Block ))A (?!(?:And|Or|To|For|In|Now|Will|Did)\b)"
    r"[A-Z][a-z]++(?<![^s]s)(?<!ed)"
)
_WORD_BEFORE = re.compile(r"(?:[A-Za-z,] |[&/+=<>-] ?|\d ?)$")
_TITLE_AFTER = re.compile(r" [A-Z][A-Za-z]")
_AFTER_A_LETTER = re.compile(
    r"[\d+&/²³^*=)]|-(?![a-z])| [-=+<>≤≥×*&/≠≈] "
    r"| (?:is|and|or|to|was|has|equals|vs|through|as in|for|comes|stands)\b(?!-)"
)
_SPELT = r" (?:[A-Z]|zero|one|two|three|four|five|six|seven|eight|nine)"
_SPELLING = re.compile(rf"{_SPELT}(?:{_SPELT}\b|[.,]?$)")
_OPERATOR_BEFORE = re.compile(r"[\w)] ?[=+*×÷^<>≤≥≠≈−] ?\(?$|\d$|\b[a-z] - $")
_OPERATOR_AFTER = re.compile(r" ?(?:[=+*×÷^<>≤≥≠≈−²³]|!=)| - [a-z\d]\b|/[a-z]\b")
_SIGNED_AFTER = re.compile(r" [+<>−]\S")  # As in "a +5 bonus".
_NOUN_AFTER = re.compile(r" (?!(?:is|and|or|for|then|when|if|in)\b)[\w$]")


def _is_shouted(match: Match[str]) -> bool:
    """A run of capitals is text, and not a list of initialisms, if it has a common word or a long one."""
    earlier, later = before(match, _CAPITALS_BEFORE), after(match, _CAPITALS_AFTER)
    if not earlier and not later:
        return False
    words = re.findall(_CAPITALS, f"{earlier[0] if earlier else ''}{match[0]}{later[0] if later else ''}")
    if sum(len(word) > 1 for word in words) < 2:
        return False
    is_whole = match.string.isupper() and max(map(len, words)) >= 4
    return is_whole or not _COMMON_WORDS.isdisjoint(words) or max(map(len, words)) >= _LONG_WORD


def _capitals(match: Match[str]) -> str | None:
    word, ending = match["word"], match["ending"] or ""
    if word in _ALSO_WORDS:
        is_spelt = before(match, _ARTICLE_BEFORE) or (word == "US" and match.start() == 0)
        if is_spelt or not _is_shouted(match):
            return match[0] if is_spelt or word == "AD" else None
    elif word in _INITIALISMS:
        return word + ending.lower()
    elif word == "OK" or ending.islower() or not re.search("[AEIOUY]", word) or not _is_shouted(match):
        return None
    return match[0].capitalize() if match.start() == 0 else match[0].lower()


def _capital_a(match: Match[str]) -> str | None:
    if _VERB_AND_ARTICLE.match(match.string, match.start()):
        return None
    if before(match, _LETTERED_BEFORE) or after(match, _AFTER_A_LETTER) or after(match, _SPELLING):
        return "A"
    if _is_shouted(match) and after(match, _TITLE_AFTER):
        return "a" if match.start() else None
    return "A" if before(match, _WORD_BEFORE) and not after(match, _TITLE_AFTER) else None


def _variable_a(match: Match[str]) -> str | None:
    is_variable = after(match, _OPERATOR_AFTER) or (
        before(match, _OPERATOR_BEFORE) and not after(match, _NOUN_AFTER)
    )
    return "A" if is_variable and not after(match, _SIGNED_AFTER) else None


CLASSES = (
    TokenClass(
        re.compile(r"(?<!\d)(?P<word>[A-Z]{2,}+)(?P<ending>['’][A-Z]{1,2}|['’]?s)?(?![^\W_])"), _capitals, "A"
    ),
    TokenClass(re.compile(r"I['’](?:M|VE|LL|D)\b"), lambda match: match[0].capitalize(), "A"),
    TokenClass(re.compile(r"CO(?=[2₂]\b)"), lambda match: match[0], "A"),
    TokenClass(re.compile(r"A(?![A-Za-zÀ-ɏ.'’]|-[a-z])"), _capital_a, "A"),
    TokenClass(re.compile(r"a(?![A-Za-zÀ-ɏ])"), _variable_a, "a"),
)
