"""Follows a text's marks in the same way for every model: their voices, rates and pauses."""

from collections.abc import Iterator

import numpy as np

from omnibus.errors import invalid_field
from omnibus.marks import MARK, Pause, Pronunciation, Style, check_total_pause, read_mark
from omnibus.protocol.frames import Audio, End, Usage
from omnibus.protocol.requests.base import MAX_SPEED, MIN_SPEED, voice_name
from omnibus.protocol.requests.speech import SpeechRequest, VoiceAlias

MAX_VOICES = 32  # Each may be a recording to read and encode.
# These describe the request's own voice, so they do not apply to one that a mark names.
_OWN_VOICE_FIELDS = ("ref_audio", "ref_text", "speaker_embedding", "task_type")


def styled(request: SpeechRequest, style: Style) -> SpeechRequest:
    """Return the request that speaks in a style, with `voice_aliases` applied."""
    name = style.voice or request.voice or ""
    target = request.voice_aliases.get(name.lower(), name)
    alias = target if isinstance(target, VoiceAlias) else VoiceAlias.model_construct(voice=target, rate=1)
    speed = request.speed * alias.rate * style.rate
    if not MIN_SPEED <= speed <= MAX_SPEED:
        raise invalid_field(
            "input" if style.rate != 1 else "voice_aliases",
            f"A rate times `speed` must lie between {MIN_SPEED} and {MAX_SPEED:g}, and one gives {speed:g}.",
        )
    fields = dict.fromkeys(_OWN_VOICE_FIELDS if style.voice else ())
    return request.model_copy(update=fields | {"voice": voice_name(alias.voice), "speed": speed})


def check_marks(request: SpeechRequest, text: str) -> dict[str | None, set[str]]:
    """Refuse a bad mark before the request queues. Return the voices that marks name, each with its IPA."""
    style = Style() if request.has_voice_marks else None
    voices: dict[str | None, set[str]] = {None: set()}
    styles, paused = set(), 0.0
    for match in MARK.finditer(text):
        match mark := read_mark(match, style):
            case Style():
                styles.add(style := mark)
                voices.setdefault(mark.voice, set())
                check_voice_count(len(voices))
            case Pause(seconds):
                check_total_pause(paused := paused + seconds)
            case Pronunciation(_, "ipa", ipa):
                voices[style.voice if style else None].add(ipa)
    for style in styles:
        styled(request, style)
    return voices


def check_voice_count(count: int) -> None:
    if count > MAX_VOICES:
        raise invalid_field("input", f"A request may have {MAX_VOICES} voices. Split the text.")


def voice_label(request: SpeechRequest, style: Style, default: str | None = None) -> str | None:
    """Return the name that word times give a style's voice. They give none unless marks may change it."""
    return (style.voice or request.voice or default or "default") if request.has_voice_marks else None


def pause_frames(pause: Pause, speed: float, rate: int, stretch: float = 1) -> Iterator[Audio]:
    """Yield a pause's silence, `stretch` times as long as it is to be heard, a second at a time."""
    length = round(pause.seconds / (1 if pause.is_exact else speed) * stretch * rate)
    for start in range(0, length, rate):
        yield Audio(samples=np.zeros(min(rate, length - start), np.float32), sample_rate=rate)


def join_ends(ends: list[End]) -> End:
    """Return the end of a reply that was spoken in several runs."""
    counts = [end.usage.model_dump(exclude_none=True) for end in ends]
    usage = {key: sum(count.get(key, 0) for count in counts) for key in set().union(*counts)}
    results = [end.result for end in ends if end.result is not None]
    return End(
        finish_reason="length" if any(end.finish_reason == "length" for end in ends) else "stop",
        usage=Usage(**usage),
        result={key: value for result in results for key, value in result.items()} or None,
    )
