"""German, French, Spanish, Italian and Portuguese are read as a person would read them.

The expected readings are model-labelled.
"""

import random
import re
import unicodedata

import pytest

from omnibus_services.text.european.speller import LANGUAGES
from omnibus_services.text.languages import EVERY_LANGUAGE
from omnibus_services.text.phonemizer import Phonemizer
from omnibus_services.text.readings import Reading, apply_readings
from omnibus_services.text.spellers import spell_by_language, spell_for_espeak
from omnibus_services.text.stream import TextStream
from omnibus_services.text.unit_names import SHORT_UNITS, UNIVERSAL_UNITS
from omnibus_services.text.words import spoken_text
from tests.services.text.test_cost import count_calls

GERMAN = """
Am 3. Oktober ist z. B. frei. | Am dritten Oktober ist zum Beispiel frei.
Der 1. Mai und ihr 2. Kind | Der erste Mai und ihr zweites Kind
in der 3. Etage als 1. Sieger | in der dritten Etage als erster Sieger
vom 10.–12. Juli, am 3./4. Juni | vom zehnten bis zwölften Juli, am dritten und vierten Juni
Der Termin ist am 3. | Der Termin ist am dritten.
1. Mehl sieben. | erstens: Mehl sieben.
um 14:30 Uhr, 1:00 Uhr | um vierzehn Uhr dreißig, ein Uhr
9.00-12.30 Uhr | neun Uhr bis zwölf Uhr dreißig
22:00 - 6:00 | zweiundzwanzig Uhr bis sechs Uhr
nach 2:30 Std. | nach zwei Stunden und dreißig Minuten.
am 15.01.1984 | am fünfzehnten Januar neunzehnhundert vierundachtzig
Wir feiern am 24.12. | Wir feiern am vierundzwanzigsten Dezember.
eine 20%ige Lösung | eine zwanzigprozentige Lösung
vor 1500 Menschen in den 80ern | vor eintausend fünfhundert Menschen in den achtzigern
–3,5 °C bis +1 °C | minus drei Komma fünf Grad Celsius bis plus ein Grad Celsius
Es kostet 1 €, 12,50 € oder 0,99 € | Es kostet einen Euro, zwölf Euro fünfzig oder neunundneunzig Cent
1.200,- € und 1 Mrd. € | eintausend zweihundert Euro und eine Milliarde Euro
1\u202f000\u202f000 Leute | eine Million Leute
nach 1 Stunde, 1 t, Gleis 1 | nach einer Stunde, eine Tonne, Gleis eins
12 €/m² und 6 l/100 km | zwölf Euro pro Quadratmeter und sechs Liter pro einhundert Kilometer
1/2 l, 1 1/2 EL, ¾ TL | ein halber Liter, eineinhalb Esslöffel, drei viertel Teelöffel
5–10 %, 10 - 3, 3:1 | fünf bis zehn Prozent, zehn minus drei, drei zu eins
6 × 10²³, 1e-5 | sechs mal zehn hoch dreiundzwanzig, eins mal zehn hoch minus fünf
a² < 8 : 2 = 4 | a hoch zwei kleiner als acht geteilt durch zwei gleich vier
030/12345, PIN 1984 | null drei null, eins zwei drei vier fünf, PIN eins neun acht vier
Hauptstr. 2a, 10115 Berlin | Hauptstraße zwei a, eins null eins eins fünf Berlin
Ludwig XIV. war unter Karl V. nicht da | Ludwig der Vierzehnte war unter Karl dem Fünften nicht da
der II. Weltkrieg, Teil IV, Generation X | der zweite Weltkrieg, Teil vier, Generation X
Er kam 2020 – 15 Jahre später | Er kam zweitausend zwanzig – fünfzehn Jahre später
Es sind ca. 5, Nr. 4 usw. | Es sind zirka fünf, Nummer vier und so weiter.
"""
FRENCH = """
-3,5 °C à 14h30 | moins trois virgule cinq degrés Celsius à quatorze heures trente
le 1er, la 1re, le 2e, le XIXe siècle | le premier, la première, le deuxième, le dix-neuvième siècle
Louis XIV et François Ier | Louis quatorze et François premier
Le ver, la vie, 5 l'an | Le ver, la vie, cinq l'an
M. Dupont et Mme Roy, n° 4, etc. | Monsieur Dupont et madame Roy, numéro quatre, et cetera.
le 01/05/2020 | le premier mai deux mille vingt
9h-12h, 21:01 | neuf heures à douze heures, vingt-et-une heures une
24h/24 | vingt-quatre heures sur vingt-quatre
12,50 € et 1 000 000 € | douze euros cinquante et un million d'euros
3,5 M€ et 45 k€/an | trois virgule cinq millions d'euros et quarante-cinq mille euros par an
2 000 000 habitants | deux millions d'habitants
1 sœur, 21 personnes, 1,5 km | une sœur, vingt-et-une personnes, un virgule cinq kilomètre
1 1/2 h, 3/4 l, 15/20 | une heure et demie, trois quarts de litre, quinze sur vingt
entre 10-20 % | entre dix et vingt pour cent
au 06 12 34 56 07 | au zéro six, douze, trente-quatre, cinquante-six, zéro sept
Votre code est 4829 | Votre code est quatre huit deux neuf
2x - 1 = -y | deux x moins un égale moins y
3,05 m en 52 av. J.-C. | trois virgule zéro cinq mètres en cinquante-deux avant Jésus-Christ.
"""
SPANISH = """
Hace -7 °C, Sr. García | Hace menos siete grados Celsius, señor García
el 1.º, la 1.ª, el 3.er piso, el 1.º piso | el primero, la primera, el tercer piso, el primer piso
el 1° de mayo, a 180º, 25º C | el primero de mayo, a ciento ochenta grados, veinticinco grados Celsius
1 día, 21 personas, 31 días, 21 % | un día, veintiuna personas, treinta y un días, veintiuno por ciento
300 000 personas y 200 £ | trescientas mil personas y doscientas libras
El 1 gana en 1999 muchas veces | El uno gana en mil novecientos noventa y nueve muchas veces
12,50 €, $1,500, $500 pesos | doce euros con cincuenta, mil quinientos dólares, quinientos pesos
1.000.000 € y 2 M€ | un millón de euros y dos millones de euros
el 15/01/2020 a la 1:05 | el quince de enero de dos mil veinte a la una y cinco
Felipe VI, Isabel II, Alfonso XIII | Felipe sexto, Isabel segunda, Alfonso trece
el siglo XXI, la II Guerra, LO VI AYER | el siglo veintiuno, la segunda Guerra, LO VI AYER
½ taza, 3/4 taza, 1 1/2 l | media taza, tres cuartos de taza, un litro y medio
Llama al 112, ganó 3-1 | Llama al uno uno dos, ganó tres a uno
Ud. vive en EE. UU. | Usted vive en Estados Unidos.
—7 personas —dijo | —siete personas —dijo
"""
ITALIAN = """
-3,5 °C | meno tre virgola cinque gradi Celsius
Il 1° maggio alle 14:30 | Il primo maggio alle quattordici e trenta
12,50 €, 2 mln €, 1 km | dodici euro e cinquanta, due milioni di euro, un chilometro
Luigi XIV, il XX secolo, 3/4 l | Luigi quattordicesimo, il ventesimo secolo, tre quarti di litro
"""
PORTUGUESE = """
No 1º andar, -2 °C às 14h30 | No primeiro andar, menos dois graus Celsius às catorze horas e trinta
R$ 12,50, 2 pessoas, 200 t | doze reais e cinquenta centavos, duas pessoas, duzentas toneladas
Pedro II em 01/05/1840 | Pedro segundo em primeiro de maio de mil oitocentos e quarenta
"""
OTHERS = [
    ("ru", "Сейчас -7 °C, 21 km, Ту-154", "Сейчас минус 7 градусов Цельсия, 21 километр, Ту-154"),
    ("pl", "Jest –7 °C, 10-20 km, 22 kg", "Jest minus 7 stopni Celsjusza, 10-20 kilometrów, 22 kilogramy"),
    ("und", "-7 °C", "-7 °C"),
]
TABLES = {"de": GERMAN, "fr": FRENCH, "es": SPANISH, "it": ITALIAN, "pt": PORTUGUESE}
CASES = [(code, *line.split(" | ")) for code, table in TABLES.items() for line in table.strip().splitlines()]
PIECES = [
    *"0123456789-–−+<>=×÷/:.,%€$£°ºª²½^*()' '  ",
    *[
        "10",
        "000",
        "1984",
        "h",
        "e",
        "er",
        "x",
        "km",
        "m",
        "M",
        "Mio",
        "Uhr",
        "I",
        "V",
        "X",
        "Nr.",
        "am ",
        "٣",
    ],
]


def read(text, language):
    return apply_readings(text, spell_by_language(text, language))


@pytest.mark.parametrize(("language", "written", "spoken"), CASES + OTHERS)
async def test_a_sentence_is_read_whole_and_as_a_person_would(language, written, spoken):
    parts = [part async for _, part in TextStream(written, language=language).parts(1)]
    assert [spoken_text(part) for part in parts if isinstance(part, list)] == [spoken]


def test_a_number_and_its_unit_keep_their_own_places():
    assert spell_by_language("Es sind 5 kg.", "de") == [Reading(8, 9, "fünf"), Reading(10, 12, "Kilogramm")]


@pytest.mark.parametrize("code", LANGUAGES)
def test_no_sign_vanishes(code):
    language, generator = LANGUAGES[code], random.Random(0)
    units = [*UNIVERSAL_UNITS, *SHORT_UNITS, "€", "$", "£", "M€", "k€"]
    units = [unit for unit in units if unit != "º"]
    for _ in range(300):
        first, second = (
            generator.choice([str(generator.randrange(1, 3000)), "1", "0,5", "12,50", "1.000", "2 000 000"])
            for _ in range(2)
        )
        opening, unit = generator.choice(["", "Ja ", "(", "Ja: "]), generator.choice(units)
        plain = read(f"{opening}{first} {unit}", code)
        assert plain != read(f"{opening}{first}", code)
        for dash in "-–−":
            assert read(f"{opening}{dash}{first} {unit}", code).count(language.signs["−"]) == 1
        sign, space = generator.choice(list(language.signs)), generator.choice(["", " "])
        assert language.signs[sign] in read(f"{opening}{first}{space}{sign}{space}{second} {unit}", code)
        # The phonemizer would drop whatever sign is left.
        for operator in "-–*/^":
            written = f"{opening}{first}{space}{operator}{space}{second} {unit}"
            is_punctuation = operator == "–" and space and re.fullmatch(r"(19|20)\d\d", first)
            assert is_punctuation or not re.search(r"[^\w\s,'’(:-]|\d|\s-|-\s", read(written, code)), written


@pytest.mark.parametrize("code", LANGUAGES)
def test_any_mixture_gets_ordered_readings_that_leave_no_digit(code):
    generator = random.Random(0)
    for _ in range(1500):
        written = "".join(generator.choices(PIECES, k=generator.randint(1, 12)))
        readings = spell_by_language(written, code)
        places = [place for reading in readings for place in reading[:2]]
        assert places == sorted(places), written
        assert not re.search(r"[\d€$£%×÷=−]", apply_readings(written, readings)), written


@pytest.mark.parametrize("pattern", ["1", "1.", "1 ", "1,", "1-", "0 ", "1. ", "I ", "€", "1€", "(", "- "])
def test_a_longer_sentence_costs_no_more_for_each_character(pattern):
    def cost(times):
        return count_calls(lambda written: spell_by_language(written, "de"), pattern * times)

    cost(10)  # The classes are built at their first use.
    assert cost(400) < 5 * cost(100)


def test_every_language_keeps_a_quantity_readable():
    for language in set(EVERY_LANGUAGE) - {*LANGUAGES, "en"}:
        for unit, identifier in UNIVERSAL_UNITS.items():
            spoken = read(f"17 {unit}", language)
            assert "17" in spoken and identifier not in spoken and len(spoken) > 2, (language, spoken)


@pytest.fixture(scope="module")
def phonemizer():
    return Phonemizer()


@pytest.mark.parametrize(
    ("language", "written", "sounds"),
    [
        ("de", "–3 °C", "miːnʊs draɪ ɡrɑːt tsɛlziːʊs"),
        ("de", "ca. 2 GB", "tsɪɾkɑː tsvaɪ ɡiːɡɑːbaɪt"),
        ("de", "2024", "tsvaɪtaʊzənt fiːrʊnttsvantsɪç"),
        ("fr", "-3 °C", "mwɛ̃ tʁwa dəɡʁe sɛlsjys"),
        ("fr", "82 + 3", "katʁvɛ̃dø plys tʁwa"),
        ("fr", "Il n'a plus 3 ans", "il na ply tʁwaz ɑ̃"),
        ("fr", "20h, 100 €", "vɛ̃t œʁ, sɑ̃t øʁo"),
        ("es", "-7 °C", "menos sjete ɣɾaðos θelsjus"),
        ("es", "2 GB", "dos xiɣaβaɪts"),
        ("pl", "-7", "minus ɕɛdɛm"),
    ],
)
def test_espeak_says_the_readings_rightly(phonemizer, language, written, sounds):
    spoken = apply_readings(written, spell_for_espeak(written, language))
    ((phonemes,),) = phonemizer.phonemize({"espeak": {"voice": language}}, [spoken])
    assert re.sub("[ˈˌ]", "", unicodedata.normalize("NFC", "".join(phonemes))) == sounds
