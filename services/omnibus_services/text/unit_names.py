"""Names units of measure in any language, in the right number, from Unicode's CLDR."""

from decimal import Decimal
from functools import lru_cache

from babel.units import format_unit

# These symbols are no word in any language.
UNIVERSAL_UNITS = {
    **dict.fromkeys(["°C", "° C", "ºC", "º C", "℃"], "temperature-celsius"),
    **dict.fromkeys(["°F", "° F", "ºF", "℉"], "temperature-fahrenheit"),
    **dict.fromkeys(["km²", "km2"], "area-square-kilometer"),
    **dict.fromkeys(["m²", "m2"], "area-square-meter"),
    **dict.fromkeys(["cm²", "cm2"], "area-square-centimeter"),
    **dict.fromkeys(["m³", "m3"], "volume-cubic-meter"),
    **dict.fromkeys(["cm³", "cm3"], "volume-cubic-centimeter"),
    **dict.fromkeys(["µm", "μm"], "length-micrometer"),
    **dict.fromkeys(["µg", "μg"], "mass-microgram"),
    **dict.fromkeys(["ml", "mL"], "volume-milliliter"),
    **dict.fromkeys(["kB", "KB"], "digital-kilobyte"),
    "‰": "concentr-permille",
    "km/h": "speed-kilometer-per-hour",
    "m/s": "speed-meter-per-second",
    "m/s²": "acceleration-meter-per-square-second",
    "mph": "speed-mile-per-hour",
    "km": "length-kilometer",
    "cm": "length-centimeter",
    "mm": "length-millimeter",
    "nm": "length-nanometer",
    "kg": "mass-kilogram",
    "mg": "mass-milligram",
    "cl": "volume-centiliter",
    "dl": "volume-deciliter",
    "hl": "volume-hectoliter",
    "ms": "duration-millisecond",
    "kW": "power-kilowatt",
    "MW": "power-megawatt",
    "GW": "power-gigawatt",
    "kWh": "energy-kilowatt-hour",
    "kcal": "energy-kilocalorie",
    "kJ": "energy-kilojoule",
    "mA": "electric-milliampere",
    "Ω": "electric-ohm",
    "Hz": "frequency-hertz",
    "kHz": "frequency-kilohertz",
    "MHz": "frequency-megahertz",
    "GHz": "frequency-gigahertz",
    "hPa": "pressure-hectopascal",
    "kPa": "pressure-kilopascal",
    "mbar": "pressure-millibar",
    "Nm": "torque-newton-meter",
    "MB": "digital-megabyte",
    "GB": "digital-gigabyte",
    "TB": "digital-terabyte",
    "Mbit": "digital-megabit",
    "Gbit": "digital-gigabit",
}
# These are units only in a language that is known not to use them otherwise.
SHORT_UNITS = {
    "%": "concentr-percent",
    "°": "angle-degree",
    "º": "angle-degree",
    "m": "length-meter",
    "ha": "area-hectare",
    "g": "mass-gram",
    "t": "mass-tonne",
    "l": "volume-liter",
    "L": "volume-liter",
    "h": "duration-hour",
    "min": "duration-minute",
    "s": "duration-second",
    "V": "electric-volt",
    "A": "electric-ampere",
    "W": "power-watt",
}


@lru_cache(1024)
def quantity_phrase(amount: str, unit: str, language: str) -> str:
    """Return a decimal amount with its unit's name, in the language's order. `{}` stands for the amount."""
    phrase = format_unit(Decimal(amount), unit, "long", format="'{}'", locale=language)
    return " ".join(phrase.split())
