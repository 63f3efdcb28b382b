"""Lists the voices and transcribers as Home Assistant needs them, and finds the one that is asked for."""

import asyncio
import logging
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from importlib.metadata import version
from typing import Any

from wyoming.event import Event
from wyoming.info import AsrModel, AsrProgram, Attribution, Info, TtsProgram, TtsVoice

from omnibus import Card, Client, OmnibusError
from omnibus.errors import format_list, quote_text, unsupported_field
from omnibus.protocol.kinds import SPEECH, TRANSCRIPTION, Kind
from omnibus.protocol.subjects import model_token
from omnibus_gateway.dispatch.catalog import Catalog
from omnibus_gateway.wyoming.events import Voice

_KINDS = (SPEECH, TRANSCRIPTION)
_UPLOADS_SECONDS = 0.5  # Home Assistant waits one second for the whole answer.
# Home Assistant has these codes for the languages that models call Norwegian and Javanese.
_OTHER_CODES = {"no": "nb", "jw": "jv"}
_ARTIFACT: dict[str, Any] = {"attribution": Attribution(name="Omnibus", url=""), "installed": True}

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class _ListedVoice:
    model: str
    name: str
    languages: list[str]


class Models:
    """A model that is down stays listed, so that a worker's restart changes nothing in Home Assistant."""

    def __init__(self, client: Client, catalog: Catalog) -> None:
        self._client = client
        self._catalog = catalog
        self._cards: dict[tuple[str, str], Card] = {}
        self._uploads: list[dict[str, Any]] = []
        self._listing: asyncio.Task[None] | None = None
        self._listing_problem: str | None = None

    async def describe(self) -> Event:
        """Home Assistant makes its entities from the first answer, and tries again after a failure."""
        await self._refresh()
        routing = self._catalog.routing
        defaults = {routing.defaults[kind.name] for kind in _KINDS if kind.name in routing.defaults}
        if absent := (defaults or set(routing.expected)) - {name for _, name in self._cards}:
            raise OmnibusError("no_worker", f"No worker has started yet for: {format_list(absent)}.")
        speakers, transcribers = map(self._default_first, _KINDS)
        if not speakers and not transcribers:
            raise OmnibusError("no_worker", "No speech model or transcriber has a worker.")
        return await asyncio.to_thread(_build_info, _list_voices(speakers, self._uploads), transcribers)

    async def find_voice(self, voice: Voice) -> tuple[str, str | None]:
        """Return the model and its voice. With no model, the voice's name chooses one, as over HTTP."""
        if voice.name:
            name = f"{voice.name}/{voice.speaker}" if voice.speaker else voice.name
            # A model's name may have slashes too, and so may a voice's.
            known = {*self._catalog.routing.expected, *(c.name for c in await self._catalog.speech_cards())}
            model = max((model for model in known if name.startswith(f"{model}/")), key=len, default="")
            return model, name.removeprefix(f"{model}/") if model else name
        if not voice.language:
            return "", None
        await self._refresh()
        for listed in _list_voices(self._default_first(SPEECH), self._uploads):
            if _base_code(voice.language) in listed.languages:
                return listed.model, listed.name
        raise unsupported_field("voice.language", f"No voice speaks {quote_text(voice.language)}.")

    async def find_transcriber(self, name: str, language: str | None) -> str:
        """Home Assistant names no model, and offers the languages of all. So the language chooses one."""
        model = await self._catalog.resolve_model(TRANSCRIPTION, name)
        if name or not language:
            return model
        code, card = _base_code(language), await self._catalog.find_card(TRANSCRIPTION, model)
        if card and code not in _transcriber_languages(card):
            others = TRANSCRIPTION.filter_cards(await self._catalog.discover())
            return next((other.name for other in others if code in _transcriber_languages(other)), model)
        return model

    async def _refresh(self) -> None:
        if not self._listing or self._listing.done():
            self._listing = asyncio.create_task(self._list_uploads())
        cards, _ = await asyncio.gather(
            self._catalog.discover(), asyncio.wait([self._listing], timeout=_UPLOADS_SECONDS)
        )
        removed = self._catalog.routing.removed
        self._cards = {
            (each.stage, each.name): each for each in self._cards.values() if each.name not in removed
        }
        self._cards |= {(card.stage, card.name): card for card in cards}

    async def _list_uploads(self) -> None:
        """A failing store leaves the last list in place, since the models' own voices still work."""
        try:
            self._uploads = (await self._client.voices("list"))["uploaded_voices"]
            self._listing_problem = None
        except OmnibusError as error:
            if error.message != self._listing_problem:
                log.warning("The uploaded voices cannot be listed: %s", error.message)
            self._listing_problem = error.message

    def _default_first(self, kind: Kind) -> list[Card]:
        cards, routing = kind.filter_cards(list(self._cards.values())), self._catalog.routing
        default = model_token(kind.default_model(cards, routing.stack) or "")
        return sorted(cards, key=lambda card: (model_token(card.name) != default, card.name))


def _list_voices(cards: list[Card], uploads: list[dict[str, Any]]) -> Iterator[_ListedVoice]:
    for card in cards:
        every = _with_other_codes(card.capabilities.get("supported_languages", ()))
        own, forms = card.capabilities.get("speaker_languages", {}), card.upload_forms
        usable = [upload["name"] for upload in uploads if upload.get("embedding_dim") in forms]
        for name in (*card.voices, *(name for name in usable if not card.has_voice(name))):
            yield _ListedVoice(card.name, name, _with_other_codes([own[name]]) if name in own else every)


def _build_info(voices: Iterable[_ListedVoice], transcribers: list[Card]) -> Event:
    """Home Assistant uses only the first program of each sort, so one program has all the models."""
    tts_voices = [
        TtsVoice(
            name=f"{voice.model}/{voice.name}",
            description=f"{voice.name} ({voice.model})",
            version=None,
            languages=voice.languages,
            **_ARTIFACT,
        )
        for voice in voices
    ]
    models = [
        AsrModel(
            name=card.name,
            description=card.name,
            version=None,
            languages=_transcriber_languages(card),
            **_ARTIFACT,
        )
        for card in transcribers
    ]
    program: dict[str, Any] = _ARTIFACT | {
        "name": "Omnibus",
        "description": "Omnibus",
        "version": version("omnibus-serve"),
    }
    tts = [TtsProgram(voices=tts_voices, supports_synthesize_streaming=True, **program)] if tts_voices else []
    asr = [AsrProgram(models=models, supports_transcript_streaming=True, **program)] if models else []
    return Info(tts=tts, asr=asr).event()


def _transcriber_languages(card: Card) -> list[str]:
    return _with_other_codes(card.capabilities.get("languages", ()))


def _with_other_codes(codes: Iterable[str]) -> list[str]:
    return sorted({each for code in codes for each in (code, _OTHER_CODES.get(code, code))})


def _base_code(language: str) -> str:
    return re.split("[-_]", language.lower())[0]
