"""Defines the aspect ratios that an image can have. Its codes form the same square grid in all of them."""

import math

GRID = 27
_SIDE, _MULTIPLE = 768, 16
_PORTRAIT_RATIOS = [(1, 1), (1, 2), (3, 4), (3, 5), (4, 5), (6, 9), (9, 16)]


def _side(own: int, other: int) -> int:
    return int(_SIDE * math.sqrt(own / other)) // _MULTIPLE * _MULTIPLE


SIZES = {f"{w}:{h}": (_side(w, h), _side(h, w)) for pair in _PORTRAIT_RATIOS for w, h in (pair, pair[::-1])}


def nearest_ratio(width: int, height: int) -> str:
    return min(SIZES, key=lambda ratio: abs(math.log(SIZES[ratio][0] / SIZES[ratio][1] * height / width)))
