"""Spells out the numbers in Chinese text, for models that were trained on text without digits."""

import re
from collections.abc import Callable

_DIGITS = "零一二三四五六七八九"
_PLACES = ((10**8, "亿"), (10**4, "万"), (1000, "千"), (100, "百"), (10, "十"))
_LONGEST_CARDINAL = 12  # A longer run of digits is read one by one.
_FULL_WIDTH = str.maketrans("０１２３４５６７８９％", "0123456789%")
_CURRENCIES = {"¥": "元", "￥": "元", "$": "美元", "€": "欧元", "£": "英镑"}
_UNITS = {"km": "公里", "cm": "厘米", "mm": "毫米", "m": "米", "kg": "千克", "mg": "毫克", "g": "克"}
_UNITS |= {"ml": "毫升", "℃": "摄氏度", "°C": "摄氏度", "°": "度"}
_OPERATORS = {"+": "加", "×": "乘", "*": "乘", "÷": "除以", "=": "等于", ":": "比"}
_OPERATORS |= dict.fromkeys("~～-", "到")
# Before these measure words, 2 is 两.
_MEASURES = "个只位名次天年种本条张件家块元岁台辆倍杯份周点千万亿米克斤"
_NUMBER = r"[0-9]+(?:\.[0-9]+)?"


def _digits(digits: str, one: str = "一") -> str:
    return "".join(_DIGITS[int(digit)] for digit in digits).replace("一", one)


def _integer(number: int) -> str:
    for place, name in _PLACES:
        if number >= place:
            count, rest = divmod(number, place)
            head = ("两" if count == 2 and place > 10 else _integer(count)) + name
            return head + (("零" if rest < place // 10 else "") + _integer(rest) if rest else "")
    return _DIGITS[number]


def _number(text: str) -> str:
    whole, *decimals = text.split(".")  # A version has several.
    if len(whole) > _LONGEST_CARDINAL or re.match("0.", whole):
        spoken = _digits(whole, one="幺")
    else:
        spoken = re.sub("^一十", "十", _integer(int(whole)))
        spoken = re.sub("(?<=[十零])两(?=[万亿])", "二", spoken)
    return "点".join([spoken, *map(_digits, decimals)])


def _time(hours: str, minutes: str, seconds: str | None) -> str:
    def part(digits: str, unit: str) -> str:
        return f"{'零' * (0 < int(digits) < 10)}{int(digits)}{unit}"

    spoken = f"{int(hours)}点" + (part(minutes, "分") if int(minutes) or seconds else "")
    return spoken + (part(seconds, "秒") if seconds else "")


# These apply in order. Each function gets its pattern's groups, and the last spells the digits that are left.
_RULES: dict[str, Callable[..., str]] = {
    r"([0-9]{1,3}(?:,[0-9]{3})++)(?![0-9])": lambda number: number.replace(",", ""),
    r"([12][0-9]{3})[-/.]([01]?[0-9])[-/.]([0-3]?[0-9])(?![0-9])日?": lambda year, month, day: (
        f"{year}年{int(month)}月{int(day)}日"
    ),
    r"((?:1[0-9]|20)[0-9]{2})(?=(?:[-~～][0-9]{4})?年)([-~～]?)": lambda year, dash: (
        _digits(year) + "到" * len(dash)
    ),
    r"([01]?[0-9]|2[0-4]):([0-5][0-9])(?::([0-5][0-9]))?(?![0-9])": _time,
    r"(1[3-9][0-9]{9}|(?:0[0-9]{2,3}-|[48]00-?[0-9]{3}-)[0-9]{4,8})(?![0-9.])": lambda phone: _digits(
        phone.replace("-", ""), one="幺"
    ),
    f"([{''.join(_CURRENCIES)}]) ?({_NUMBER}[万亿]*)": lambda sign, amount: amount + _CURRENCIES[sign],
    r"([0-9]+)/([0-9]+)": lambda above, below: f"{below}分之{above}",
    f"({_NUMBER}) ?({'|'.join(_UNITS)})(?![A-Za-z])": lambda number, unit: number + _UNITS[unit],
    f"({_NUMBER}%?) ?- ?(?={_NUMBER} ?=)": lambda number: f"{number}减",
    f"({_NUMBER}%?) ?([{re.escape(''.join(_OPERATORS))}]) ?(?=-?[0-9])": lambda number, operator: (
        number + _OPERATORS[operator]
    ),
    r"(?<![A-Za-z])-(?=[0-9])": lambda: "负",
    f"({_NUMBER})%": lambda number: f"百分之{number}",
    f"(?<![第.])2(?=[{_MEASURES}]|小时|分钟|公[里斤])(?!年级)": lambda: "两",
    r"([0-9]+(?:\.[0-9]+)*)": _number,
}


def normalize_chinese(text: str) -> str:
    text = text.translate(_FULL_WIDTH)
    for pattern, spell in _RULES.items():
        text = _replace(text, pattern, spell)
    return text


def _replace(text: str, pattern: str, spell: Callable[..., str]) -> str:
    """No match starts inside a number."""
    return re.sub(f"(?<![0-9]){pattern}", lambda found: spell(*found.groups()), text)
