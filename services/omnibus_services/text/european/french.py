"""The words and grammar of French readings."""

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
    regular,
)

_FEMININE = (
    r"(?!(?:côté|été|comité|député|invité|musée|lycée|trophée|million|avion|camion|champion|silence)s?\b)"
    r"(?:\w*(?:tion|sion|té|ée|ure|ette|elle|ance|ence|ie|ière|ille|ine|ade|esse|euse|trice|onne)|heure|minute"
    r"|seconde|fois|nuit|page|place|chambre|pièce|femme|cuillère|tasse|tranche|pomme|porte|table"
    r"|chose|erreur|maison|saison|ligne|étape|étoile|carte|boîte|gousse|voix|classe|guerre|équipe|ville|salle"
    r"|réponse|offre|photo|dose|goutte|victime|entreprise|commune|école|langue|lettre|République"
    r"|sœur|mère|dame|fleur|couleur|valeur|main|clé|rue|note|tâche|notification|livres?(?= st))s?"
)
_LINK = r"(?: (?:est(?: le)?|au))? ?:?"
_CENTIME = regular("centime")
_MONTHS = {"janv": "janvier", "févr": "février", "avr": "avril", "juil": "juillet", "sept": "septembre"}
_MONTHS |= {"oct": "octobre", "nov": "novembre", "déc": "décembre"}

FRENCH = Language(
    code="fr",
    cardinals=[Form(FEMININE, noun=_FEMININE), Form(MASCULINE)],
    ordinals=[Form(FEMININE_ORDINAL, "la|une|[mts]a"), Form(MASCULINE_ORDINAL)],
    ordinal_endings={
        "(?:[èe]?re|ʳᵉ|nde)s?": FEMININE_ORDINAL,
        "(?:i?[èe]me|er|ᵉʳ|nd|è|e|ᵉ)s?": MASCULINE_ORDINAL,
    },
    noun_after=r"(?!(?:de|des|du|et|ou|à|au|aux|en|dans|par|pour|sur|sont|est|les?|la|qui|que)\b|d['’])[a-zà-ÿœ]{2,}",
    plural_after=r"\w+[sx]",
    comma="virgule",
    point="point",
    decimals_as_number=3,
    signs={
        "−": "moins",
        "+": "plus",
        "±": "plus ou moins",
        "×": "fois",
        "÷": "divisé par",
        "=": "égale",
        "≠": "différent de",
        "≈": "environ",
        "<": "inférieur à",
        ">": "supérieur à",
        "≤": "inférieur ou égal à",
        "≥": "supérieur ou égal à",
        "√": "racine carrée de",
        "∞": "infini",
        "→": "vers",
        "&": "et",
        "§": "paragraphe",
        "№": "numéro",
    },
    to="à",
    between=("entre", "et"),
    score="à",
    out_of="sur",
    per="par",
    powers={"": "puissance", "2": "au carré", "3": "au cube"},
    units={
        "ko": "digital-kilobyte",
        "Ko": "digital-kilobyte",
        "Mo": "digital-megabyte",
        "Go": "digital-gigabyte",
        "To": "digital-terabyte",
        "mn": "duration-minute",
        "j": "duration-day",
        "ch": Noun("cheval", "chevaux"),
        **dict.fromkeys(["c. à s.", "c. à soupe", "càs"], "volume-tablespoon"),
        **dict.fromkeys(["c. à c.", "c. à café", "càc"], "volume-teaspoon"),
        "mAh": Noun("milliampère-heure", "milliampères-heures"),
        "dB": regular("décibel"),
    },
    currencies={
        "€|EUR|euros?": Currency(regular("euro"), _CENTIME),
        r"(?:US)?\$|USD|dollars?": Currency(regular("dollar"), regular("cent")),
        "£|GBP": Currency(Noun("livre sterling", "livres sterling"), Noun("penny", "pence")),
        "CHF": Currency(Noun("franc suisse", "francs suisses"), _CENTIME),
        "¥|JPY": Currency(regular("yen"), regular("sen")),
        "₹|INR": Currency(regular("roupie"), regular("paisa")),
    },
    with_cents="{whole} {cents}",
    scales={
        "milliards?|Mds?|Mrd": regular("milliard"),
        "millions?|M": regular("million"),
        "[kK]": Noun("mille", "mille"),
    },
    of=("de ", "d'"),
    halves={ALONE: "un demi", MASCULINE: "un demi", FEMININE: "une demi"},
    and_a_half=("{whole} {unit} et demi", "{whole} {unit} et demie"),
    denominators={3: Noun("tiers", "tiers"), 4: regular("quart")},
    conjunction="et",
    date=" ",
    first_day="premier",
    date_before="le|du|au|(?:lun|mar|mercre|jeu|vendre|same)di|dimanche",
    year_before="en|depuis|année",
    counted_after=r"\w+s",
    minutes=FEMININE,
    time="{hours} {minute}",
    full_hour="{hours}",
    duration="{hours} {minute}",
    time_before="(?!)",
    time_after="heures?|h",
    code_before=(
        r"(?:code(?! postal)(?: (?:de |d['’])?\w+)?|PIN|mot de passe"
        rf"|numéro de (?:commande|suivi|dossier|compte)){_LINK}"
    ),
    phone_before=rf"(?:tél\.?|téléphone|fax|portable){_LINK}",
    phone_pairs=True,
    label_before="n[°º]|numéro|page|chapitre|tome|acte|scène|livre|partie|titre|article|ligne|phase|type|annexe",
    kings=(
        "Louis|Henri|Charles|François|Philippe|Napoléon|Jean|Paul|Benoît|Pie|Léon|Grégoire|Clément|Guillaume"
        "|Édouard|Richard|Georges?|Albert|Léopold|Frédéric|Pierre|Nicolas|Alexandre|Ramsès|Mohammed|Hassan"
    ),
    queens="[ÉE]li[sz]abeth|Catherine|Marie|Isabelle|Cléopâtre",
    regnal_ordinals=1,
    abbreviations={
        "av. J.-C.": "avant Jésus-Christ",
        "apr?. J.-C.": "après Jésus-Christ",
        f"MM.{BEFORE_A_NAME}": "messieurs",
        r"(?<![A-Z]\W\s)(?<![A-Z]\W-)M.(?=\s(?:[A-ZÀ-Ý]|le\s|de\s|et\s))": "monsieur",
        "Mmes": "mesdames",
        "Mme.?": "madame",
        "Mlle.?": "mademoiselle",
        "Mgr": "monseigneur",
        f"Dr.?{BEFORE_A_NAME}": "docteur",
        f"Pr.?{BEFORE_A_NAME}": "professeur",
        r"Ste(?=[-\s][A-ZÉ])": "Sainte",
        r"St(?=[-\s][A-ZÉ])": "Saint",
        "p. ex.": "par exemple",
        r"par\sex.": "par exemple",
        "c.-à-d.|c-à-d": "c'est-à-dire",
        "etc.": "et cetera",
        "cf.": "voir",
        "env.": "environ",
        "tél.": "téléphone",
        "av.": "avenue",
        "bd": "boulevard",
        "svp|SVP|s.v.p.": "s'il vous plaît",
        "rdv|RDV": "rendez-vous",
        "Cie": "compagnie",
        "n[°º]": "numéro",
        f"pp?.{BEFORE_A_NUMBER}": "page",
        f"art.{BEFORE_A_NUMBER}": "article",
        f"chap.{BEFORE_A_NUMBER}": "chapitre",
        f"vol.{BEFORE_A_NUMBER}": "volume",
        r"(?:(?<=[IVX]e\s)|(?<=\de\s))s.": "siècle",
        **{rf"(?:(?<=\d\s)|(?<=1er\s)){short}.": month for short, month in _MONTHS.items()},
    },
)
