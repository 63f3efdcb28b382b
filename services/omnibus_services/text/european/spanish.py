"""The words and grammar of Spanish readings."""

from omnibus_services.text.european.language import (
    ALONE,
    BEFORE_A_NUMBER,
    FEMININE,
    FEMININE_ORDINAL,
    MASCULINE,
    MASCULINE_ORDINAL,
    Currency,
    Form,
    Language,
    Noun,
    regular,
)

_FEMININE = (
    r"(?!(?:día|mapa|planeta|idioma|clima|\w*(?:grama|blema|tema)|avión|aviones|camión|camiones)s?\b)"
    r"(?i:\w*(?:as?|[csx]ión|[csx]iones|[dt]ad(?:es)?)|vez|veces|mujer(?:es)?|ley(?:es)?|flor(?:es)?|imagen"
    r"|imágenes|(?:noche|tarde|parte|calle|clase|llave|muerte|serie|especie|foto|moto|mano)s?)"
)
_NOUN = (
    r"(?!(?:de|del|en|al|el|la|las|los|es|son|era|fue|ha|han|está|por|para|con|sin|que|se|más|menos|entre|hasta"
    r"|desde|sobre|contra|como|pero|no|dcha|izq|izqda|derecha|izquierda|una?)\b)[a-zà-ÿ]{2,}"
)
_LINK = r"(?: (?:es(?: el)?|al))?:?"
_CENTAVO = regular("centavo")
_MONTHS = {"ene": "enero", "feb": "febrero", "abr": "abril", "ago": "agosto", "sept?": "septiembre"}
_MONTHS |= {"oct": "octubre", "nov": "noviembre", "dic": "diciembre"}

SPANISH = Language(
    code="es",
    cardinals=[
        Form(ALONE, noun="por (?:ciento|mil)"),
        Form(ALONE, "el|del|al", r"(?!\w*(?:s|ón)\b)\w+"),
        Form(MASCULINE, "los"),
        Form(FEMININE, noun=f"(?:mil )?{_FEMININE}"),
        Form(MASCULINE),
    ],
    ordinals=[
        Form(FEMININE_ORDINAL, "las?|una"),
        Form("ordinal-masculine-adjective", noun=rf"{_NOUN}|[A-Z][a-zà-ÿ]+"),
        Form(MASCULINE_ORDINAL),
    ],
    ordinal_endings={
        r"\.?(?:er|ᵉʳ)": "ordinal-masculine-adjective",
        r"\.?ª|(?:era|[rdtmvn]a)|\.a": FEMININE_ORDINAL,
        r"\.?[º°]|(?:ero|[rdtmvn]o)|\.o": None,
    },
    article_before="el|la|del|al|su|mi|tu|nuestro",
    # The hundreds agree before "mil" too, which CLDR's rules miss.
    corrections={FEMININE: ("ientos(?!.*mill)", "ientas")},
    noun_after=_NOUN,
    plural_after=r"\w+s|mil",
    comma="coma",
    point="punto",
    decimals_as_number=2,
    signs={
        "−": "menos",
        "+": "más",
        "±": "más menos",
        "×": "por",
        "÷": "dividido entre",
        "=": "igual a",
        "≠": "distinto de",
        "≈": "aproximadamente",
        "<": "menor que",
        ">": "mayor que",
        "≤": "menor o igual que",
        "≥": "mayor o igual que",
        "√": "raíz cuadrada de",
        "∞": "infinito",
        "→": "a",
        "&": "y",
        "§": "párrafo",
        "№": "número",
    },
    to="a",
    between=("entre(?: las?)?", "y"),
    score="a",
    out_of="sobre",
    per="por",
    powers={"": "elevado a", "2": "al cuadrado", "3": "al cubo"},
    units={
        **dict.fromkeys(["hs", "hrs", "hrs."], "duration-hour"),
        "seg": "duration-second",
        "gr": "mass-gram",
        "CV": "power-horsepower",
        **dict.fromkeys(["cda.", "cdas."], "volume-tablespoon"),
        **dict.fromkeys(["cdta.", "cdtas."], "volume-teaspoon"),
        "mAh": Noun("miliamperio hora", "miliamperios hora"),
        "dB": regular("decibelio"),
    },
    currencies={
        "€|EUR|euros?": Currency(regular("euro"), regular("céntimo")),
        r"MX\$|MXN|ARS|COP|CLP|pesos?": Currency(regular("peso"), _CENTAVO),
        r"(?:US)?\$|USD|dólar(?:es)?": Currency(Noun("dólar", "dólares"), _CENTAVO),
        "£|GBP": Currency(regular("libra"), regular("penique")),
        "CHF": Currency(Noun("franco suizo", "francos suizos"), regular("céntimo")),
        "¥|JPY": Currency(Noun("yen", "yenes"), Noun("sen", "senes")),
        "₹|INR": Currency(regular("rupia"), regular("paisa")),
    },
    with_cents="{whole} con {cents}",
    scales={
        "millones|millón|mill|M": Noun("millón", "millones"),
        "[kK]": Noun("mil", "mil"),
    },
    of=("de ", "de "),
    halves={ALONE: "un medio", MASCULINE: "medio", FEMININE: "media"},
    and_a_half=("{whole} {unit} y medio", "{whole} {unit} y media"),
    denominators={3: regular("tercio")},
    conjunction="y",
    date=" de ",
    first_day="uno",
    date_before="el|del|al|día|lunes|martes|miércoles|jueves|viernes|sábado|domingo",
    year_before="en|desde|año",
    counted_after=r"\w+s",
    time="{hour} y {minute}",
    full_hour="{hour}",
    duration="{hours} y {minute}",
    time_before="a las?",
    time_after="horas?|hrs|hs?",
    code_before=(
        r"(?:(?:código|clave)(?: (?:de )?\w+)?|PIN|contraseña|C\. ?P\."
        rf"|número de (?:pedido|cuenta|seguimiento)){_LINK}"
    ),
    phone_before=rf"(?:tel\.?|tfno\.?|teléfono|móvil|celular|fax|ll[aá]m\w+ al){_LINK}",
    label_before=(
        r"n\.?[º°]|núm\.|número|pág\.|página|capítulo|tomo|acto|parte|título|artículo|línea|fase|tipo|anexo|canal"
        r"|siglos?(?: [IVX]+ (?:y|al))?|s\.|puerta|sala|nivel|paso|grupo|habitación|versión"
    ),
    kings=(
        "Felipe|Carlos|Alfonso|Fernando|Enrique|Luis|Juan|Pablo|Pedro|Jaime|Sancho|Benedicto|Pío|León|Gregorio"
        "|Francisco|Jorge|Eduardo|Ricardo|Guillermo|Federico|Nicolás|Alejandro|Napoleón|Ramsés"
    ),
    queens="Isabel|Juana|Catalina|María|Margarita|Cleopatra",
    regnal_ordinals=10,
    abbreviations={
        "Sr.": "señor",
        "Sra.": "señora",
        "Sres.": "señores",
        "Sras.": "señoras",
        "Srta.": "señorita",
        "Dr.": "doctor",
        "Dra.": "doctora",
        "Dña.": "doña",
        "Prof.": "profesor",
        "Profa.": "profesora",
        "Lic.": "licenciado",
        "Ing.": "ingeniero",
        "Gral.": "general",
        "Sto.": "Santo",
        "Sta.": "Santa",
        "[UV]ds.": "ustedes",
        "[UV]d.": "usted",
        "EE.? UU.?": "Estados Unidos",
        "p. ej.": "por ejemplo",
        "etc.": "etcétera",
        "aprox.": "aproximadamente",
        r"(?<=[\dIVX]\s)a. (?:de )?C.": "antes de Cristo",
        r"(?<=[\dIVX]\s)d. (?:de )?C.": "después de Cristo",
        "a. m.": "a eme",
        "p. m.": "pe eme",
        "avda.|[Aa]v.": "avenida",
        "Pza.": "plaza",
        r"C/(?=\s?[A-ZÁÉ]\w)": "calle",
        "dcha.": "derecha",
        "izq(?:da)?.": "izquierda",
        "dpto.|depto.": "departamento",
        "tel.|[Tt]fno.": "teléfono",
        "págs.": "páginas",
        "pág.": "página",
        "núm.": "número",
        "n.?[º°]": "número",
        "máx.": "máximo",
        "mín.": "mínimo",
        f"art.{BEFORE_A_NUMBER}": "artículo",
        f"cap.{BEFORE_A_NUMBER}": "capítulo",
        r"s.(?=\s[IVX]+\b)": "siglo",
        **{rf"(?:(?<=\d\s)|(?<=\d\sde\s)){short}.": month for short, month in _MONTHS.items()},
    },
)
