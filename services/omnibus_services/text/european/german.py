"""The words and grammar of German readings."""

from omnibus_services.text.european.language import (
    ALONE,
    BEFORE_A_NAME,
    BEFORE_A_NUMBER,
    FEMININE,
    MASCULINE,
    Currency,
    Form,
    Language,
    Noun,
)
from omnibus_services.text.european.numerals import STOP

_ADJECTIVE = r"(?:[a-zäöü]+e[mnrs]? )?"
_FEMININE = _ADJECTIVE + (
    r"(?!(?:Ende|Wochenende|Name|Kunde|Junge|Kollege|Gebäude|Finale|\w*[Bb]yte|\w*[Aa]mpere|Promille)\b)"
    r"(?=[A-ZÄÖÜ])(?i:\w*(?:e|ung|heit|keit|schaft|ion|tät|ik|erin|entin|liga|zeit|nacht|person|zahl|stadt"
    r"|tür|hand|frau|fahrt|wahl|saison|armee|welt|tafel|zwiebel|kartoffel|nachricht|datei|mail|million))"
)
_NEUTER = _ADJECTIVE + (
    r"(?=[A-ZÄÖÜ])(?i:\w*(?:chen|um|ment|jahr|mal|kind|buch|haus|spiel|tor|zimmer|kapitel|quartal|semester"
    r"|hundert|tausend|gramm|prozent|promille|pfund|grad|volt|watt|byte|bit|hertz|ampere|ohm|glas|stück|auto"
    r"|geschoss|ende|finale|gebäude|viertel|ticket|paket|bett)|Ei|OG|Jh)"
)
_DATIVE = "aus|bei|mit|nach|seit|von|zu|in|ab|vor|binnen"
_ACCUSATIVE = "für|um|ohne|gegen|durch|kostet|kosten|dauert|hat|habe|haben|nimm|brauche|braucht|brauchen"
_POSSESSIVE = "(?:[dkms]?ein|ihr|unser|eur)"
_WEEKDAY = r"(?:\w+tag|Mittwoch|Sonnabend|[MDFS][oira]\.),?"
_MONTH = "Januar|Jänner|Februar|März|April|Mai|Juni|Juli|August|September|Oktober|November|Dezember"
_DAYS = ["Montag", "Dienstag", "Mittwoch", "Donnerstag", "Freitag", "Samstag", "Sonntag"]
_LINK = r"(?: (?:ist|lautet|war))?:?"
_CENT = Noun("Cent", "Cent")


def _same(word: str) -> Noun:
    return Noun(word, word)


GERMAN = Language(
    code="de",
    cardinals=[
        Form(MASCULINE, noun=r"Uhr|-\w+"),
        Form("cardinal-r", _DATIVE, _FEMININE),
        Form(FEMININE, noun=_FEMININE),
        Form("cardinal-m", _DATIVE),
        Form("cardinal-n", noun=r"[a-zäöü]+en [A-ZÄÖÜ]\w+"),
        Form("cardinal-neuter", noun=_NEUTER),
        Form("cardinal-n", _ACCUSATIVE),
        Form(MASCULINE),
    ],
    ordinals=[
        Form("ordinal-n", rf"(?:am|im|vom|zum|beim)(?: {_WEEKDAY})?|zur|de[mns]|bis|{_POSSESSIVE}e[mnrs]"),
        Form("ordinal-n", rf"(?:jede|diese)[mn]|(?:{_DATIVE}|an|auf|während|wegen) (?:der|dieser|jeder)"),
        Form("ordinal-n", "der|dieser", _FEMININE),
        Form("ordinal", rf"der|die|das|ins|ans|(?:jede|diese)[rs]?|{_POSSESSIVE}e"),
        Form("ordinal-r", _DATIVE, _FEMININE),
        Form("ordinal-m", _DATIVE),
        Form("ordinal", noun=_FEMININE),
        Form("ordinal-s", noun=_NEUTER),
        Form("ordinal-r"),
    ],
    ordinal_stem="ordinal",
    dotted_ordinals=True,
    ordinal_after=rf"{_MONTH}|Platz|Preis|Stock|Etage|Klasse|Liga|Bundesliga|Auflage|Quartal|Advent|FC|OG",
    list_number="{}ns:",
    suffixes=r"-?(?:ern?|mal|(?: ?%-?ig|fach|prozentig|jährig|stellig|tägig|stündig|köpfig)\w{0,2})(?!\w)",
    # espeak-ng misreads the vowels of a long compound.
    corrections={"": (r"(?<=tausend)(?!ste|$| )|(?<=hundert)(?!ste|tausend|$| )", " ")},
    noun_after=rf"-?{_ADJECTIVE}[A-ZÄÖÜ][a-zäöüß]+",
    comma="Komma",
    point="Punkt",
    decimals_as_number=0,
    signs={
        "−": "minus",
        "+": "plus",
        "±": "plus minus",
        "×": "mal",
        "÷": "geteilt durch",
        "=": "gleich",
        "≠": "ungleich",
        "≈": "ungefähr",
        "<": "kleiner als",
        ">": "größer als",
        "≤": "kleiner oder gleich",
        "≥": "größer oder gleich",
        "√": "Wurzel aus",
        "∞": "unendlich",
        "→": "nach",
        "&": "und",
        "§": "Paragraf",
        "§§": "Paragrafen",
        "№": "Nummer",
    },
    to="bis",
    between=("zwischen", "und"),
    score="zu",
    out_of="von",
    over="zu",
    per="pro",
    powers={"": "hoch"},
    units={
        **dict.fromkeys(["Std.", "Std"], "duration-hour"),
        **dict.fromkeys(["Min.", "min.", "Min"], "duration-minute"),
        **dict.fromkeys(["Sek.", "sek.", "Sek"], "duration-second"),
        **dict.fromkeys(["ct", "Ct.", "Ct"], _CENT),
        "qm": "area-square-meter",
        "EL": "volume-tablespoon",
        "TL": "volume-teaspoon",
        "Stk.": _same("Stück"),
        "Pck.": _same("Päckchen"),
        "mAh": Noun("Milliamperestunde", "Milliamperestunden"),
        "dB": _same("Dezibel"),
    },
    currencies={
        "€|EUR|Euro": Currency(_same("Euro"), _CENT),
        r"(?:US-?)?\$|USD|Dollar": Currency(_same("Dollar"), _CENT),
        "£|GBP": Currency(_same("Pfund"), Noun("Penny", "Pence")),
        "CHF|Franken": Currency(_same("Franken"), _same("Rappen")),
        "¥|JPY": Currency(_same("Yen"), _same("Sen")),
        "₹|INR": Currency(Noun("Rupie", "Rupien"), Noun("Paisa", "Paise")),
    },
    with_cents="{whole} {cents}",
    scales={
        "Million(?:en)?|Mio": Noun("Million", "Millionen"),
        "Milliarden?|Mrd": Noun("Milliarde", "Milliarden"),
        "Tsd|[kT]": _same("tausend"),
    },
    halves={
        ALONE: "ein halb",
        MASCULINE: "ein halber",
        FEMININE: "eine halbe",
        "cardinal-neuter": "ein halbes",
        "cardinal-m": "einem halben",
        "cardinal-n": "einen halben",
        "cardinal-r": "einer halben",
    },
    and_a_half=("{stem}einhalb {units}",) * 2,
    denominators={100: _same("hundertstel"), 1000: _same("tausendstel")},
    denominator_endings=_same("l"),
    conjunction="und",
    date=" ",
    date_before=rf"(?:am|vom|zum)(?: {_WEEKDAY})?|de[mnr]|{_WEEKDAY}",
    years="numbering-year",
    year_before=rf"Jahre?s?|seit|Anfang|Mitte|Ende|{_MONTH}",
    counted_after=r"Menschen|Leute|Personen|Einwohner|Mitarbeiter|Seiten|Stück|Tonnen|(?i:\w*(?:meter|gramm|liter))n?",
    hours=MASCULINE,
    time="{hour} Uhr {minute}",
    full_hour="{hour} Uhr",
    duration="{hours} {minute}",
    time_before="gegen",
    time_after="Uhr",
    hours_after=rf"Stunden|Std{STOP}?|h",
    code_before=rf"(?:\w*code|\w*kode|PIN|TAN|PLZ|Postleitzahl|Passwort|\w+(?:nummer|-?nr\.)){_LINK}",
    phone_before=rf"(?:Tel\.?|Telefon|Fax|Handy|Mobil|Notruf|Durchwahl|wähl(?:e|en Sie|t) die){_LINK}",
    label_before=(
        r"Nr\.|Nummer|Seite|S\.|Kapitel|Teil|Band|Akt|Artikel|Art\.|Absatz|Abs\.|Abschnitt|Anlage|Gleis|Platz"
        r"|Linie|Raum|Zimmer|Stufe|Klasse|Phase|Typ|Schritt|Version|Formel|Folge|Staffel|Figur|Tabelle|§"
    ),
    kings=(
        "Ludwig|Heinrich|Karl|Friedrich|Wilhelm|Otto|Franz|Joseph|Leopold|Ferdinand|Maximilian|Konrad|Rudolf"
        "|Georg|Eduard|Richard|Philipp|Peter|Alexander|Nikolaus|Napoleon|Ramses|Gustav|Charles|Felipe|Johannes"
        "|Paul|Benedikt|Pius|Leo|Gregor|Clemens|Innozenz|Urban"
    ),
    queens="Elisabeth|Elizabeth|Katharina|Maria|Margrethe|Isabella|Kleopatra",
    regnal_ordinals=39,
    regnal_templates={
        "(?:von|mit|unter|nach|bei|zu|vor|seit)": ("dem {}n", "der {}n"),
        "(?:für|gegen|durch|ohne|an|über)": ("den {}n", "die {}"),
        "": ("der {}", "die {}"),
    },
    abbreviations={
        "z. B.": "zum Beispiel",
        "z. T.": "zum Teil",
        "z. Zt.|zzt.": "zurzeit",
        "d. h.": "das heißt",
        "u. a.": "unter anderem",
        "u. U.": "unter Umständen",
        "u. v. m.|uvm.": "und vieles mehr",
        "u. Ä.": "und Ähnliches",
        "o. Ä.": "oder Ähnliches",
        "v. a.": "vor allem",
        "i. d. R.": "in der Regel",
        "v. Chr.": "vor Christus",
        "n. Chr.": "nach Christus",
        "usw.": "und so weiter",
        "etc.": "et cetera",
        "bzw.": "beziehungsweise",
        "bspw.": "beispielsweise",
        "bzgl.": "bezüglich",
        "ca.": "zirka",
        "evtl.": "eventuell",
        "ggf.": "gegebenenfalls",
        "inkl.": "inklusive",
        "exkl.": "exklusive",
        "zzgl.": "zuzüglich",
        "abzgl.": "abzüglich",
        "vgl.": "vergleiche",
        "geb.": "geboren",
        "gem.": "gemäß",
        "MwSt.|MwSt": "Mehrwertsteuer",
        "Jh.": "Jahrhundert",
        "Mio.": "Millionen",
        "Mrd.": "Milliarden",
        "Nr.": "Nummer",
        "Tel.": "Telefon",
        "Dr. med.": "Doktor der Medizin",
        "Dr.": "Doktor",
        "Prof.": "Professor",
        "Str.": "Straße",
        r"(?P<street>[A-ZÄÖÜ]\w{2,30})str.": "{street}straße",
        f"Hr.{BEFORE_A_NAME}": "Herr",
        f"Hrn.{BEFORE_A_NAME}": "Herrn",
        f"Fr.{BEFORE_A_NAME}": "Frau",
        f"St.{BEFORE_A_NAME}": "Sankt",
        "Mo.? [-–] Fr.?": "Montag bis Freitag",
        **{
            short + BEFORE_A_NUMBER: word
            for short, word in {
                **{f"{day[:2]}.,?": day for day in _DAYS},
                "S.": "Seite",
                "Abs.": "Absatz",
                "Abb.": "Abbildung",
                "Art.": "Artikel",
                "Bd.": "Band",
                "Kap.": "Kapitel",
                "max.": "maximal",
                "mind.": "mindestens",
                "rd.": "rund",
            }.items()
        },
        **{rf"(?<=\d\W\s){month[:3]}.": month for month in _MONTH.split("|") if len(month) > 4},
        r"(?<=\d\W\s)Sept.": "September",
    },
)
