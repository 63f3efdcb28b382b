"""The audio formats that callers can ask for."""

from dataclasses import dataclass, field

from omnibus.errors import format_list, quote_text, unsupported_field


@dataclass(frozen=True)
class AudioFormat:
    name: str
    media_type: str
    codec: str | None = None  # FFmpeg's names; None is plain s16le
    container: str | None = None
    container_options: dict[str, str] = field(default_factory=dict)
    bit_rate: int | None = None  # for each channel
    only_rate: int | None = None
    only_channels: int | None = None


_FORMATS = (
    AudioFormat("wav", "audio/wav"),
    AudioFormat("pcm", "audio/pcm"),
    # Without tags, so that files joined end to end still play as one.
    AudioFormat("mp3", "audio/mpeg", "libmp3lame", "mp3", {"id3v2_version": "0", "write_xing": "0"}, 64_000),
    # Ogg holds audio back until a page is full, which by default takes a second.
    AudioFormat("opus", "audio/ogg", "libopus", "ogg", {"page_duration": "40000"}, 48_000),
    AudioFormat("aac", "audio/aac", "aac", "adts", bit_rate=64_000),
    AudioFormat("flac", "audio/flac", "flac", "flac", {"metadata_header_padding": "0"}),
    AudioFormat("mulaw", "audio/basic", "pcm_mulaw", "mulaw", only_rate=8_000, only_channels=1),
)
FORMATS = {audio_format.name: audio_format for audio_format in _FORMATS}


def format_named(name: str, field: str = "response_format") -> AudioFormat:
    if name.lower() not in FORMATS:
        raise unsupported_field(
            field, f"{quote_text(name)} is not served. Set it to one of: {format_list(FORMATS)}."
        )
    return FORMATS[name.lower()]
