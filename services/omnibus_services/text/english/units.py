"""Lists the symbols of units and currencies, and their names."""

import re

from omnibus_services.text.readings import any_of

SCALES = {
    "k": "thousand",
    "m": "million",
    "mm": "million",
    "mn": "million",
    "b": "billion",
    "bn": "billion",
    "t": "trillion",
    "tn": "trillion",
}


def _table(rows: str) -> dict[str, str]:
    """Each entry is some symbols, an equals sign and a name. A tilde marks where the plural's s goes."""
    entries = (entry.split("=") for entry in rows.split(";"))
    return {symbol: name.strip() for symbols, name in entries for symbol in symbols.split()}


def _prefixed(rows: str) -> dict[str, str]:
    """Each entry is a unit's symbol and its metric prefixes, an equals sign and its name."""
    names = _table("n=nano; µ μ=micro; m=milli; c=centi; d=deci; k=kilo; M=mega; G=giga; T=tera; P=peta")
    entries = ((*symbols.split(), name) for symbols, name in (entry.split("=") for entry in rows.split(";")))
    return {
        prefix + symbol: names.get(prefix, "") + name
        for symbol, prefixes, name in entries
        for prefix in ("", *prefixes)
    }


UNITS = _prefixed(
    """m nµμmck=meter~; g nµμmk=gram~; s nµμm=second~; L µμmcd=liter~; l µμmcd=liter~; V mk=volt~;
    A µμm=amp~; W mkMGT=watt~; Wh kMGT=watt hour~; Hz kMGT=hertz; J kM=joule~; N k=newton~; Pa kMG=pascal~;
    mol µμm=mole~; bps kMG=bit~ per second; Sv µμm=sievert~"""
) | _table(
    """%=percent; ‰=per mille; °=degree~; °C ºC ℃ C=degree~ Celsius; °F ºF ℉ F=degree~ Fahrenheit; K=kelvin;
    in=inch~; ft=foot~; yd yds=yard~; mi=mile~; ha=hectare~; sqft=square foot~; sqm=square meter~; px=pixel~;
    lb lbs=pound~; oz=ounce~; kgs Kg KG=kilogram~; kms Km KM=kilometer~; mcg=microgram~;
    tsp tsps=teaspoon~; tbsp tbsps Tbsp tbs=tablespoon~; gal=gallon~; qt=quart~; cc=cubic centimeter~;
    sec secs=second~; min mins=minute~; h hr hrs=hour~; wk wks=week~; mo mos=month~; yr yrs=year~;
    mph MPH m.p.h.=mile~ per hour; kph kmh k.p.h.=kilometer~ per hour; mpg MPG m.p.g.=mile~ per gallon;
    rpm RPM r.p.m.=revolution~ per minute; bpm BPM=beat~ per minute; fps FPS=frame~ per second; kt kts=knot~;
    kB KB kb=kilobyte~; MB mb=megabyte~; GB gb=gigabyte~; TB=terabyte~; PB=petabyte~; Mb Mbit=megabit~;
    Gb Gbit=gigabit~; KiB=kibibyte~; MiB=mebibyte~; GiB=gibibyte~; TiB=tebibyte~; Kbps=kilobit~ per second;
    mAh=milliamp hour~; Ah=amp hour~; Ω=ohm~; kΩ=kilohm~; MΩ=megohm~; µF μF=microfarad~; dB=decibel~;
    eV=electron volt~; hp=horsepower; Nm=newton meter~; cal=calorie~; kcal=kilocalorie~; MP=megapixel~;
    psi=pound~ per square inch; hPa=hectopascal~; mbar=millibar~; atm=atmosphere~; ppm=part~ per million;
    mmHg=millimeter~ of mercury; IU=international unit~; bp bps=basis point~; pt pts=point~; pcs=piece~;
    pkg=package~; Å=angstrom~"""
)

CURRENCIES = _table(
    """$=dollar~,cent~; US$ USD=US dollar~,cent~; A$ AU$ AUD=Australian dollar~,cent~;
    C$ CA$ CAD=Canadian dollar~,cent~; NZ$ NZD=New Zealand dollar~,cent~; HK$ HKD=Hong Kong dollar~,cent~;
    S$ SGD=Singapore dollar~,cent~; R$ BRL=real~,centavo~; € EUR=euro~,cent~; £ GBP=pound~,penny~;
    ¥ JPY=yen,sen; CNY RMB=yuan,fen; ₹ INR Rs Rs.=rupee~,paisa~; CHF=Swiss franc~,centime~; ₩ KRW=won,;
    ₽ RUB=ruble~,kopek~; ₺=lira,; ₴=hryvnia~,; ₪=shekel~,; ₦=naira,; ₱=peso~,centavo~; ₫=dong,; ฿=baht,;
    ₿ BTC=bitcoin,; ¢=cent~,"""
)
_IRREGULAR = {"foots": "feet", "inchs": "inches", "pennys": "pence", "paisas": "paise", "reals": "reais"}


def inflect(name: str, singular: bool) -> str:
    if singular:
        return name.replace("~", "")
    return " ".join([_IRREGULAR.get(word, word) for word in name.replace("~", "s").split()])


MINIMUM = r"min\.?(?= (?:wage|age|price|temp|order|spend|size|length|value)s?\b)"
UNIT = f"(?:(?!{MINIMUM}){any_of(UNITS)})"
CURRENCY_SIGNS = "".join(symbol for symbol in CURRENCIES if len(symbol) == 1)
UNIT_FOLLOWS = re.compile(rf" ?(?!in\b|A\b|s\b){UNIT}(?![A-Za-z'’])")
