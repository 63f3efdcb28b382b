"""Defines the audio formats that callers can ask for."""

from dataclasses import dataclass, field

from omnibus.errors import format_list, quote_text, unsupported_field


@dataclass(frozen=True)
class AudioFormat:
    name: str
    media_type: str
    codec: str | None = None  # The codec and the container have FFmpeg's names. None means plain s16le.
    container: str | None = None
    container_options: dict[str, str] = field(default_factory=dict)
    bit_rate: int | None = None  # bits/s per channel
    fixed_rate: int | None = None
    fixed_channels: int | None = None


_FORMATS = (
    AudioFormat("wav", "audio/wav"),
    AudioFormat("pcm", "audio/pcm"),
    # Tags are left out, so that concatenated files still play as one.
    AudioFormat("mp3", "audio/mpeg", "libmp3lame", "mp3", {"id3v2_version": "0", "write_xing": "0"}, 64_000),
    # Ogg holds audio back until a page is full, which by default takes a second.
    AudioFormat("opus", "audio/ogg", "libopus", "ogg", {"page_duration": "40000"}, 48_000),
    AudioFormat("aac", "audio/aac", "aac", "adts", bit_rate=64_000),
    AudioFormat("flac", "audio/flac", "flac", "flac", {"metadata_header_padding": "0"}),
    AudioFormat("mulaw", "audio/basic", "pcm_mulaw", "mulaw", fixed_rate=8_000, fixed_channels=1),
    AudioFormat("alaw", "audio/pcma", "pcm_alaw", "alaw", fixed_rate=8_000, fixed_channels=1),
)
FORMATS = {audio_format.name: audio_format for audio_format in _FORMATS}


def get_audio_format(name: str, field: str = "response_format") -> AudioFormat:
    if name[:80].lower() not in FORMATS:  # Lowering takes 12 bytes for each character.
        raise unsupported_field(
            field, f"{quote_text(name)} is not served. Set it to one of: {format_list(FORMATS)}."
        )
    return FORMATS[name.lower()]
