"""Parses a caller's JSON within limits on memory and time.

`json.loads` holds the GIL until it is done, even on a thread. It takes 25 times the size of a document of
small values, and 8 times the size of one with a single emoji. So a large document is read in chunks, which
counts its values and decodes its strings, and `json.loads` gets only what lies between the strings.
"""

import asyncio
import codecs
import json
import re
from collections.abc import Iterator
from json.decoder import scanstring  # type: ignore[attr-defined]
from typing import Any

from omnibus.errors import OmnibusError

# The keys of objects count too. A full batch with an embedding of 2,048 values for each item fits.
MAX_VALUES = 70_000
MAX_DEPTH = 64
MAX_TEXT_BYTES = 4 * 1024 * 1024  # This is about a million tokens.
_CHUNK_SIZE = _MAX_KEY_CHARACTERS = 32 * 1024
# This stops at an escape that is cut short, or that may be the first half of a surrogate pair.
_WHOLE_ESCAPES = re.compile(
    r"(?: [^\\]++ | \\[^u] | \\u(?![dD][89abAB]).{4} | \\u.{4} (?: \\u[dD][c-fC-F].. | (?=.{6}) ) )*+",
    re.DOTALL | re.VERBOSE,
)
_SPACES = re.compile(r"[ \t\r\n]+")


async def parse_json(document: bytes | str) -> Any:
    """Do as `load_json` does, on a thread if the document is large."""
    if len(document) <= _CHUNK_SIZE:
        return load_json(document)
    return await asyncio.to_thread(load_json, document)


def load_json(document: bytes | str) -> Any:
    """Parse JSON in any of its encodings, with or without a BOM, as Windows saves it."""
    small = len(document) <= _CHUNK_SIZE
    try:
        value = json.loads(document) if small else _parse_in_chunks(document)
    except RecursionError:
        raise too_deep() from None
    except ValueError as error:
        # In a large document, the error's position is one within a chunk.
        problem = error if small else getattr(error, "msg", error)
        # Python's advice on a long integer follows a semicolon, and is of no use to a caller.
        message = f"This is not JSON in UTF-8: {str(problem).partition(';')[0]}."
        raise OmnibusError("invalid_request", message) from None
    if any(depth > MAX_DEPTH for depth, _ in walk(value)):
        raise too_deep()
    return value


def walk(value: Any) -> Iterator[tuple[int, Any]]:
    """Yield a value and all the keys and values in it, each with the number of containers around it."""
    depth, level = 0, [value]
    while level:
        below: list[Any] = []
        for item in level:
            yield depth, item
            if isinstance(item, dict):
                below += [*item, *item.values()]
            elif isinstance(item, list | tuple):
                below += item
        depth, level = depth + 1, below


def strings_in(value: Any) -> Iterator[str]:
    return (item for _, item in walk(value) if isinstance(item, str))


def text_size(value: Any) -> int:
    """Return the size in UTF-8 of all the strings in a value."""
    return sum(
        len(text) if text.isascii() else len(text.encode(errors="surrogatepass"))
        for text in strings_in(value)
    )


def too_deep() -> OmnibusError:
    return OmnibusError("invalid_request", f"Lists and objects may be nested {MAX_DEPTH} deep.")


def too_many_values(limit: int) -> OmnibusError:
    return OmnibusError("invalid_request", f"A request holds at most {limit:,} keys and values.")


def too_much_text(param: str | None = None) -> OmnibusError:
    return OmnibusError(
        "invalid_request",
        f"A request holds at most {MAX_TEXT_BYTES >> 20} MiB of text, beside its files.",
        param,
    )


def _parse_in_chunks(document: bytes | str) -> Any:
    outline: list[str] = []  # This is the document, with each string's index in place of its content.
    strings: list[str] = []
    string, is_open = "", False  # CPython grows a string in place, where a join would be one long copy.
    values = characters = 0
    for piece, in_string, complete in _split_at_quotes(document):
        if not in_string:
            # Each value but the first follows one of these signs.
            values += sum(map(piece.count, ",:[{"))
            if not piece.isascii():
                raise ValueError("Text stands outside quotes")
            outline.append(_SPACES.sub(" ", piece))
            characters += len(outline[-1])
        elif not (string.isascii() and piece.isascii()):
            # A file in base64 is ASCII. Any other string may take four bytes for each character.
            characters += len(piece) + len(string) * string.isascii()
        if characters > MAX_TEXT_BYTES:
            raise too_much_text()
        if max(values, len(strings)) > MAX_VALUES:
            raise too_many_values(MAX_VALUES)
        if in_string:
            string += piece
        if in_string and complete:
            outline.append(f'"{len(strings)}"')
            strings.append(string)
            string = ""
        is_open = in_string and not complete
    if is_open:
        raise ValueError("Unterminated string")
    # Long integers are slow to convert, and a call into Python lets other threads run between them.
    return _insert_strings(json.loads("".join(outline), parse_int=lambda digits: int(digits)), strings)


def _split_at_quotes(document: bytes | str) -> Iterator[tuple[str, bool, bool]]:
    """Yield each piece of the document, whether it is a string's content, and whether a quote follows it."""
    in_string = False
    for chunk in _decode_chunks(document):
        closed, position = chunk + '"', 0
        while position < len(closed):
            if in_string:
                piece, position = scanstring(closed, position)
            else:
                end = closed.index('"', position)
                piece, position = closed[position:end], end + 1
            yield piece, in_string, (at_quote := position < len(closed))
            in_string ^= at_quote


def _decode_chunks(document: bytes | str) -> Iterator[str]:
    """Yield the document in chunks, none of which ends inside a character or an escape."""
    chunks: Iterator[Any] = (document[at : at + _CHUNK_SIZE] for at in range(0, len(document), _CHUNK_SIZE))
    if isinstance(document, bytes):
        chunks = codecs.iterdecode(chunks, json.detect_encoding(document), "surrogatepass")
    rest = ""
    for chunk in chunks:
        text = rest + chunk
        whole = _WHOLE_ESCAPES.match(text) if "\\" in text[-12:] else None
        end = whole.end() if whole else len(text)
        yield text[:end]
        rest = text[end:]
    yield rest


def _insert_strings(value: Any, strings: list[str]) -> Any:
    if isinstance(value, str):
        return strings[int(value)]
    if isinstance(value, list):
        return [_insert_strings(item, strings) for item in value]
    if isinstance(value, dict):
        if any(len(strings[int(key)]) > _MAX_KEY_CHARACTERS for key in value):
            raise OmnibusError("invalid_request", f"A key may have {_MAX_KEY_CHARACTERS:,} characters.")
        return {strings[int(key)]: _insert_strings(item, strings) for key, item in value.items()}
    return value
