"""Checks the limits of a msgpack message before it is unpacked.

Unpacking holds the GIL until it is done, and makes 72 bytes of an empty map's one. The library limits each
list and string, but not their sum.
"""

from omnibus.protocol.json_values import MAX_DEPTH, MAX_TEXT_BYTES, too_deep, too_many_values, too_much_text

# This holds an hour of speech codes.
MAX_PACKED_VALUES = 100_000

# This maps a value's first byte to its kind, the width of the length that follows, and a fixed length.
_FORMATS: dict[int, tuple[str, int, int]] = {
    **dict.fromkeys(range(256), ("scalar", 0, 0)),
    **{0x80 + length: ("map", 0, length) for length in range(16)},
    **{0x90 + length: ("list", 0, length) for length in range(16)},
    **{0xA0 + length: ("text", 0, length) for length in range(32)},
    **{0xC4 + power: ("scalar", 2**power, 0) for power in range(3)},  # bin
    **{0xC7 + power: ("scalar", 2**power, 1) for power in range(3)},  # ext
    **{0xCA + power: ("scalar", 0, 4 * 2**power) for power in range(2)},  # float
    **{0xCC + power: ("scalar", 0, 2**power) for power in range(4)},  # uint
    **{0xD0 + power: ("scalar", 0, 2**power) for power in range(4)},  # int
    **{0xD4 + power: ("scalar", 0, 2**power + 1) for power in range(5)},  # fixext
    **{0xD9 + power: ("text", 2**power, 0) for power in range(3)},
    **{0xDC + power: ("list", 2 * 2**power, 0) for power in range(2)},
    **{0xDE + power: ("map", 2 * 2**power, 0) for power in range(2)},
}


def check_limits(packed: bytes | bytearray) -> None:
    """Read only the values' headers. A message that is cut short may raise IndexError."""
    position = values = text_bytes = 0
    levels = [iter(range(1))]  # Each open list or map counts off its values.
    while levels:
        for _ in levels[-1]:
            kind, width, length = _FORMATS[packed[position]]
            position += 1
            if width:
                length += int.from_bytes(packed[position : position + width])
                position += width
            if kind == "scalar":
                position += length
            elif kind == "text":
                position, text_bytes = position + length, text_bytes + length
            elif count := length * 2 if kind == "map" else length:
                if (values := values + count) > MAX_PACKED_VALUES:
                    raise too_many_values(MAX_PACKED_VALUES)
                if len(levels) > MAX_DEPTH:
                    raise too_deep()
                levels.append(iter(range(count)))
                break
        else:
            levels.pop()
    if text_bytes > MAX_TEXT_BYTES:
        raise too_much_text()
