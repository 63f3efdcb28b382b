"""Times the words that a recording is known to say, without decoding it."""

import asyncio
from bisect import bisect_left, bisect_right
from functools import partial
from itertools import accumulate

from omnibus.protocol.frames import End, Text, Usage
from omnibus_services.engine.loading.onnx_session import RunOptions
from omnibus_services.runtime.jobs import Call, Job, Wait
from omnibus_services.transcriber.chunker import AudioChunker
from omnibus_services.transcriber.whisper.decoding import WindowDecoder
from omnibus_services.transcriber.whisper.language_id import likeliest
from omnibus_services.transcriber.whisper.words import UNSPACED_LANGUAGES, Spelling, WordAligner

_MIN_WORDS_PER_WINDOW = 4  # A very long word is aligned by its beginning, so that this many fit.
# The audio or the text runs out near the end of an alignment, so the next window redoes what follows this.
_TRUSTED_FRACTION = 0.7


def force_align(
    decoder: WindowDecoder,
    aligner: WordAligner,
    chunker: AudioChunker,
    words: list[str],
    language: str | None,
) -> Job:
    """Yield `Text` frames that together have one entry for each of `words`, whatever the audio holds."""

    def spell(space: str) -> list[Spelling]:
        return [aligner.spell(space + word, aligner.max_tokens // _MIN_WORDS_PER_WINDOW) for word in words]

    pending, done, space, end = list[Spelling](), 0, " ", 0.0
    options = RunOptions()
    while done < len(words):
        window, times, consumed = chunker.window, [], 0
        if chunker.ended:
            times = [{"start": end, "end": end}] * (len(words) - done)
        elif window:
            with decoder.engine.claim_slot() as slot:
                encode = partial(decoder.encode, slot, options=options)
                languages, _ = yield Call(encode, window.frames.ravel(), abort=options.abort)
                language = language or likeliest(languages)
                space = "" if language in UNSPACED_LANGUAGES else " "
                pending = pending or (yield Call(spell, space))
                spans, consumed = yield Call(
                    partial(_align_window, aligner, slot, language, chunker), pending
                )
            del pending[: len(spans)]
            times = [window.time_span(*span) for span in spans]
        if timed := words[done : done + len(times)]:
            yield Text(
                text=space * bool(done) + space.join(timed),
                words=[{"word": word, **span} for word, span in zip(timed, times, strict=True)],
            )
            done, end = done + len(timed), times[-1]["end"]
        yield Wait(partial(asyncio.to_thread, chunker.advance, consumed))
    yield End(usage=Usage(audio_seconds=chunker.seconds), result={"language": language} if language else None)


def _align_window(
    aligner: WordAligner, slot: int, language: str, chunker: AudioChunker, words: list[Spelling]
) -> tuple[list[tuple[int, int]], int]:
    """Return the spans of the first words in frames, and how many of the window's frames they cover."""
    window = chunker.window
    count = bisect_right(list(accumulate(len(word.tokens) for word in words)), aligner.max_tokens)
    spans = aligner.align(slot, language, "transcribe", window, words[:count])
    if count == len(words) and chunker.in_last_window:
        return spans, len(window)
    trusted = count if count == len(words) else int(count * _TRUSTED_FRACTION)
    count = bisect_left([start for start, _ in spans[:trusted]], len(window) * _TRUSTED_FRACTION)
    return spans[:count], spans[count][0] if count < len(spans) else len(window)
