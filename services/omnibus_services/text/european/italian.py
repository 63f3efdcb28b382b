"""The words and grammar of Italian readings."""

from omnibus_services.text.european.language import (
    ALONE,
    BEFORE_A_NAME,
    BEFORE_A_NUMBER,
    FEMININE,
    FEMININE_ORDINAL,
    MASCULINE,
    MASCULINE_ORDINAL,
    Currency,
    Form,
    Language,
    Noun,
)

_FEMININE = (
    r"(?!(?:problema|programma|sistema|tema|chilowattora)\b)(?:\w*(?:a|zione|sione|tà)|notte|parte|classe)"
)
_LINK = r"(?: è(?: il)?)?:?"
_CENTESIMO = Noun("centesimo", "centesimi")

ITALIAN = Language(
    code="it",
    cardinals=[
        # Only "uno" itself agrees: "ventuno giorni" and "ventuno ore" are both right.
        Form(ALONE, noun=r"percento|per mille|\w+i|ore|persone"),
        Form(FEMININE, noun=_FEMININE),
        Form(MASCULINE),
    ],
    ordinals=[Form(FEMININE_ORDINAL, "(?:de|a|da|ne|su)?l?la|una"), Form(MASCULINE_ORDINAL)],
    ordinal_endings={"ª": FEMININE_ORDINAL, "[º°]": MASCULINE_ORDINAL},
    article_before="il|la|(?:de|a|da|ne|su)l(?:la)?",
    noun_after=r"(?!(?:di|del|della|da|in|al|alla|il|la|le|su|per|con|che|tra|fra|era|ha|non|sono)\b)[a-zà-ÿ]{2,}",
    comma="virgola",
    point="punto",
    decimals_as_number=2,
    signs={
        "−": "meno",
        "+": "più",
        "±": "più o meno",
        "×": "per",
        "÷": "diviso",
        "=": "uguale a",
        "≠": "diverso da",
        "≈": "circa",
        "<": "minore di",
        ">": "maggiore di",
        "≤": "minore o uguale a",
        "≥": "maggiore o uguale a",
        "√": "radice quadrata di",
        "∞": "infinito",
        "→": "verso",
        "&": "e",
        "§": "paragrafo",
        "№": "numero",
    },
    to="a",
    between=("[tf]ra(?: le| i)?", "e"),
    score="a",
    out_of="su",
    per="per",
    powers={"": "elevato a", "2": "al quadrato", "3": "al cubo"},
    units={"mq": "area-square-meter", "t": Noun("tonnellata", "tonnellate"), "CV": "power-horsepower"},
    currencies={
        "€|EUR|euro": Currency(Noun("euro", "euro"), _CENTESIMO),
        r"(?:US)?\$|USD": Currency(Noun("dollaro", "dollari"), _CENTESIMO),
        "£|GBP": Currency(Noun("sterlina", "sterline"), Noun("penny", "pence")),
        "CHF": Currency(Noun("franco svizzero", "franchi svizzeri"), _CENTESIMO),
        "¥|JPY": Currency(Noun("yen", "yen"), Noun("sen", "sen")),
        "₹|INR": Currency(Noun("rupia", "rupie"), Noun("paisa", "paise")),
    },
    with_cents="{whole} e {cents}",
    scales={"milion[ei]|mln": Noun("milione", "milioni"), "miliard[oi]|mld": Noun("miliardo", "miliardi")},
    of=("di ", "di "),
    halves={ALONE: "un mezzo", MASCULINE: "mezzo", FEMININE: "mezza"},
    and_a_half=("{whole} {unit} e mezzo", "{whole} {unit} e mezza"),
    denominators={
        value: Noun(f"{stem}o", f"{stem}i")
        for value, stem in [
            *enumerate(["terz", "quart", "quint", "sest", "settim", "ottav", "non", "decim"], 3),
            (100, "centesim"),
            (1000, "millesim"),
        ]
    },
    conjunction="e",
    date=" ",
    first_day="primo",
    date_before="il|dal|al|del",
    year_before="nel|dal|del|anno",
    counted_after=r"\w+[ie]",
    time="{hour} e {minute}",
    full_hour="{hour}",
    duration="{hours} e {minute}",
    time_before="(?:d?alle|ore)",
    time_after="(?!)",
    code_before=rf"(?:codice(?: (?:di )?\w+)?|PIN|CAP){_LINK}",
    phone_before=rf"(?:tel\.?|telefono|cellulare|fax|chiama(?:re|te)? il){_LINK}",
    label_before=r"n\.|numero|pagina|capitolo|volume|atto|canto|parte|articolo|linea|fase|tipo|binario",
    kings=(
        "Luigi|Enrico|Carlo|Emanuele|Umberto|Federico|Ferdinando|Filippo|Francesco|Napoleone|Giovanni|Paolo"
        "|Benedetto|Pio|Leone|Gregorio|Giulio|Sisto|Clemente|Alessandro"
    ),
    queens="Elisabetta|Caterina|Maria|Isabella",
    regnal_ordinals=39,
    abbreviations={
        "sig.ra": "signora",
        f"sig.{BEFORE_A_NAME}": "signor",
        "dott.ssa": "dottoressa",
        f"dott.{BEFORE_A_NAME}": "dottor",
        "prof.ssa": "professoressa",
        f"prof.{BEFORE_A_NAME}": "professor",
        "avv.": "avvocato",
        "ing.": "ingegner",
        "ecc.": "eccetera",
        r"ad\ses.": "ad esempio",
        "p. es.": "per esempio",
        "ca.": "circa",
        "tel.": "telefono",
        "pag.": "pagina",
        "a. C.": "avanti Cristo",
        "d. C.": "dopo Cristo",
        f"n(?:.|[°º]){BEFORE_A_NUMBER}": "numero",
        f"art.{BEFORE_A_NUMBER}": "articolo",
    },
)
