"""Reads web, e-mail and IP addresses, with a word for each sign in them."""

import re
from re import Match

from omnibus_services.text.english.numbers import amount, digits
from omnibus_services.text.readings import TokenClass

_SIGNS = {
    ".": "dot",
    "/": "slash",
    "-": "dash",
    "_": "underscore",
    "@": "at",
    ":": "colon",
    "?": "question mark",
    "=": "equals",
    "&": "and",
    "#": "hash",
    "%": "percent",
    "+": "plus",
    "~": "tilde",
}
_SPELT = frozenset(("www", "io", "ai", "uk", "us", "eu", "de", "ca", "au", "edu", "api", "id", "en"))
_PATH = r"(?::\d{1,5})?(?:/(?:[\w./@:?=&#%+~-]{0,400}[\w/])?)?"
_HOST = r"[\w-]{1,63}+(?:\.[\w-]{1,63}+){0,8}"
_DOMAIN = r"(?:[\w-]{1,63}+\.){1,8}(?:com|org|net|edu|gov|io|ai|dev|app|co|uk|de|fr|eu|ca|au|info|ly)\b"
_IP_ADDRESS = r"\d{1,3}(?:\.\d{1,3}){3}(?!\.?\d)"
_LINK = re.compile(
    rf"(?<![\w.-])(?=[^\W_])(?:(?:https?://|(?=www\.\w))(?P<link>{_HOST}{_PATH})"
    rf"|[\w.+-]{{1,64}}+@(?=[\w-]+\.\w){_HOST}|(?:{_DOMAIN}|localhost(?=:\d)|{_IP_ADDRESS}){_PATH})",
    re.ASCII,
)
_PIECE = re.compile(r"[^\W\d_]+|\d+|.")


def _piece(written: str) -> str:
    if written.isdecimal():
        return amount(written) if len(written) <= 2 else digits(written)
    return written.upper() if written in _SPELT else _SIGNS.get(written, written)


def _link(match: Match[str]) -> str:
    """People leave out `https://`, and a last slash."""
    return " ".join(map(_piece, _PIECE.findall((match["link"] or match[0]).rstrip("/"))))


CLASSES = (TokenClass(_LINK, _link, "0Aa"),)
