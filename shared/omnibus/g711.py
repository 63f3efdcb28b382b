"""Makes bare G.711 readable. It has no header, so only its media type or its file name tells what it is."""

import re
import struct
from email.message import Message
from pathlib import PurePath

from omnibus.errors import invalid_field

_MULAW, _ALAW = 1, 27  # These are the encodings' numbers in an AU header.
_SUFFIXES = dict.fromkeys((".mulaw", ".ulaw", ".ul", ".pcmu"), _MULAW) | dict.fromkeys(
    (".alaw", ".al", ".pcma"), _ALAW
)
_MEDIA_TYPES = dict.fromkeys(
    ("audio/basic", "audio/pcmu", "audio/mulaw", "audio/x-mulaw", "audio/ulaw"), _MULAW
) | dict.fromkeys(("audio/pcma", "audio/alaw", "audio/x-alaw", "audio/x-alaw-basic"), _ALAW)
# `audio/basic` is also the type of AU files, and telephone systems often give such names to WAV files.
_CONTAINER = re.compile(
    rb"\.snd\0|RIFF....WAVE|FORM....AIF|OggS\0|fLaC|ID3[\2-\4]\0|caff\0|\0...ftyp|\x1aE\xdf\xa3", re.S
)


def add_g711_header(file: bytes, filename: str, content_type: str = "") -> bytes:
    """Return bare G.711 as an AU file, and any other file as it is."""
    header = Message()
    header["Content-Type"] = content_type
    encoding = _MEDIA_TYPES.get(header.get_content_type()) or _SUFFIXES.get(PurePath(filename).suffix.lower())
    if not encoding or not file or _CONTAINER.match(file):
        return file
    rate, channels = str(header.get_param("rate", "8000")), str(header.get_param("channels", "1"))
    if not re.fullmatch("[1-9][0-9]{3,4}", rate) or channels not in ("1", "2"):
        raise invalid_field("file", "Its type needs a `rate` of 1000 to 99999, and 1 or 2 `channels`.")
    return struct.pack(">4s5I", b".snd", 24, len(file), encoding, int(rate), int(channels)) + file
