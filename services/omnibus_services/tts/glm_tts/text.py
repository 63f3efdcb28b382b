"""Writes text in the form that GLM-TTS was trained on: in lower case, with few marks and a final stop."""

import re

_CHINESE = re.compile("[\u4e00-\u9fff]")
_MARKS = "。？！；：、.?!;:，,"
_FULL_WIDTH = {code + 0xFEE0: code for code in range(ord("!"), ord("~") + 1)}
# These readings are those of GLM-TTS's own front end (Apache-2.0), on which the model was trained.
_GREEK = "阿尔法 贝塔 伽玛 德尔塔 艾普西龙 捷塔 依塔 西塔 艾欧塔 喀帕 拉姆达 缪 拗 克西 欧米克伦 派 肉 "
_GREEK += "西格玛 西格玛 套 宇普西龙 服艾 器 普赛 欧米伽"
_SYMBOLS = "哦 诶 平方 立方 每 方框 德尔塔 大于 小于 不等于 属于 不属于 并 交 垂直 平行 因为 所以 空集"
_SUBSETS = "真包含于 包含 包含于 真包含 不属于 非超集 不属于 非超集"
_CHINESE_READINGS = str.maketrans(
    dict(zip("αβγδεζηθικλμνξοπρςστυφχψω", _GREEK.split(), strict=True))
    | dict(zip("噢欸²³/□△><≠∈∉∪∩⊥∥∵∴∅", _SYMBOLS.split(), strict=True))
    | dict(zip("⊂⊃⊆⊇⊄⊅⊈⊉", _SUBSETS.split(), strict=True))
    | dict(zip("①②③④⑤⑥⑦⑧⑨⑩", "一二三四五六七八九十", strict=True))
)
# Each of these maps a pattern to its replacement, and they apply in order.
_CHINESE_RULES = {
    f"咯(?=[{_MARKS}])": "喽",
    r"(?<!\w)额(?!\w)": "呃",
    r"(?<=[a-z一二三四五六七八九十百千万亿]) ?\* ?(?=[a-z一二三四五六七八九十百千万亿])": "乘",
    r"——|[,:;、†]": "，",
    r"[.!…~]": "。",
    # Of the other symbols, the makers' front end removes these, and emoji.
    r"""[-_·*#\\|'"‘’“”`()\[\]{}【】「」《》『』\u200d\u2600-\u27bf\ufe0f\U0001f000-\U0001faff]""": "",
}
_ENGLISH_RULES = {
    r"(?<=[a-z]) ?\* ?(?=[a-z])": " multiply ",
    "—": " ",
    "’": "'",
    "!": ".",
    r"[^\w\s.,?':;]": "",
    r"\s*([.,?:;])\s*": r"\1 ",
}


def prepare_text(text: str) -> str:
    """Text with any Chinese character follows the Chinese rules throughout."""
    if chinese := bool(_CHINESE.search(text)):
        text = text.translate(_FULL_WIDTH).lower().translate(_CHINESE_READINGS)
    text = re.sub("(?<=[a-z])-(?=[a-z])", " ", text.lower())
    for pattern, replacement in (_CHINESE_RULES if chinese else _ENGLISH_RULES).items():
        text = re.sub(pattern, replacement, text)
    # A space stays only before a Latin word, and only after another or after a mark.
    text = re.sub("(?<![a-z0-9.,?;:]) | (?![a-z0-9])", "", " ".join(text.split()))
    text = re.sub(f"[{_MARKS}](?=[{_MARKS}])", "", text)
    return text if text.endswith("?") else text.rstrip(_MARKS) + ("。" if chinese else ".")
