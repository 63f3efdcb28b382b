"""Times the words of a model that has no durations, by aligning its speech on the stack's transcriber."""

import asyncio
import io
from contextlib import aclosing
from dataclasses import dataclass
from typing import Any

import numpy as np
import soundfile
from cachetools import TTLCache

from omnibus import Audio, Card, Client, End, Frame, OmnibusError, Text
from omnibus.errors import quote_text, unsupported_field
from omnibus.protocol.kinds import TRANSCRIPTION
from omnibus.transcripts import Transcript
from omnibus.word_times import place_words, shift_words
from omnibus_services.runtime.merge import merge_streams
from omnibus_services.runtime.service import Frames
from omnibus_services.text.words import Span, Word, timed_words

# Speech runs this many segments ahead of their alignment at most.
_MAX_PENDING = 4
_CARD_SECONDS = 10


class SpokenSegment(Frame):
    """The audio since the last of these frames says these words. It never leaves the worker."""

    type: str = "spoken_segment"
    words: Any


@dataclass(frozen=True)
class Placement:
    """Says how a run's audio stands in the reply, and what it is spoken in."""

    start: float
    speed: float
    voice: str | None
    language: str | None


class Aligners:
    """Makes each request's aligner. Discovery takes 100 ms, so its result is kept for a while."""

    def __init__(self, client: Client) -> None:
        self._client = client
        self._found: TTLCache[str, Card] = TTLCache(1, _CARD_SECONDS)

    async def create(self) -> "Aligner":
        if not (card := self._found.get("card")):
            # On a busy machine, the transcriber may miss the first round.
            card = self._found["card"] = await self._find(0.1) or await self._find(1) or _refuse()
        return Aligner(self._client, card)

    async def _find(self, seconds: float) -> Card | None:
        cards = await self._client.discover(seconds)
        default = TRANSCRIPTION.default_model(cards)
        able = [
            card for card in TRANSCRIPTION.filter_cards(cards) if card.capabilities.get("word_timestamps")
        ]
        return min(able, key=lambda card: card.name != default, default=None)


def _refuse() -> Card:
    raise unsupported_field(
        "word_timestamps",
        "This model's words are timed by a transcriber, and none is running. Add one to the stack.",
    )


class Aligner:
    """Aligns each segment while the next is being spoken, so the audio never waits for it."""

    def __init__(self, client: Client, transcriber: Card) -> None:
        self._client, self._transcriber = client, transcriber
        self._pending = asyncio.Queue[tuple[list[Word], list[Audio], float, Placement] | None](_MAX_PENDING)

    async def collect(self, frames: Frames, placement: Placement) -> Frames:
        """Pass a run's frames on, and queue each `SpokenSegment` with its audio."""
        audio: list[Audio] = []
        start = 0.0
        async with aclosing(frames):
            async for frame in frames:
                if isinstance(frame, SpokenSegment):
                    if audio:
                        await self._pending.put((frame.words, audio, start, placement))
                    audio, start = [], start + sum(chunk.seconds for chunk in audio)
                    continue
                if isinstance(frame, Audio) and (audio or frame.samples.any()):
                    audio.append(frame)
                elif isinstance(frame, Audio):  # A pause may be longer than the transcriber's window.
                    start += frame.seconds
                yield frame

    async def with_words(self, speech: Frames) -> Frames:
        """Merge the times of what is collected into the reply, whose `End` waits for the last of them."""
        ends: list[Frame] = []

        async def audio() -> Frames:
            async with aclosing(speech):
                async for frame in speech:
                    if isinstance(frame, End):
                        ends.append(frame)
                    else:
                        yield frame
            await self._pending.put(None)

        async def times() -> Frames:
            while segment := await self._pending.get():
                yield await self._align(*segment)

        async with aclosing(merge_streams(audio(), times())) as frames:
            async for frame in frames:
                yield frame
        yield ends[0]

    async def _align(self, words: list[Word], audio: list[Audio], start: float, placement: Placement) -> Text:
        heard = [
            i for i, word in enumerate(words) if word.written.strip() and any(map(str.isalnum, word.spoken))
        ]
        spans: dict[int, Span] = {}
        if heard:
            times = await self._transcribe(
                [words[i].spoken.strip() for i in heard], audio, placement.language
            )
            spans = {index: (time["start"], time["end"]) for index, time in zip(heard, times, strict=True)}
        frame = timed_words(words, [spans.get(index) for index in range(len(words))])
        return place_words(shift_words(frame, start, placement.speed), placement.start, placement.voice)

    async def _transcribe(
        self, words: list[str], audio: list[Audio], language: str | None
    ) -> list[dict[str, Any]]:
        name, languages = self._transcriber.name, self._transcriber.capabilities.get("languages", ())
        fields = {"file": await asyncio.to_thread(_as_wav, audio), "words": words}
        try:
            async with self._client.run(
                "transcriber", name, fields | {"language": language if language in languages else None}
            ) as frames:
                return (await Transcript.of(frames)).words
        except OmnibusError as error:
            message = f"word_timestamps: The transcriber {quote_text(name)} timed no words. {error.message}"
            raise OmnibusError(error.code, message, "word_timestamps", "transcriber") from None


def _as_wav(audio: list[Audio]) -> bytes:
    samples = np.concatenate([chunk.samples for chunk in audio])
    soundfile.write(file := io.BytesIO(), samples, audio[0].sample_rate, format="WAV")
    return file.getvalue()
