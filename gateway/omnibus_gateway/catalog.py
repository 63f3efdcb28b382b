"""Which model a request means, and why there is no worker for it."""

import asyncio
import re
from dataclasses import dataclass, field

from omnibus import Card, Client, OmnibusError
from omnibus.errors import listed, quoted
from omnibus.subjects import model_token

_OPENAI_SPEECH_MODEL = re.compile(r"tts-1.*|gpt-4o-mini-tts.*|gpt-realtime.*")
# A busy worker may miss the first round of discovery, and is not to be called missing for that.
_SECOND_LOOK_SECONDS = 0.4


@dataclass(frozen=True)
class Routing:
    """What a stack file tells the gateway."""

    expected: tuple[str, ...] = ()
    default_speech: str | None = None
    model_aliases: dict[str, str] = field(default_factory=dict)
    voice_aliases: dict[str, str] = field(default_factory=dict)


def is_openai_model(name: str) -> bool:
    return bool(_OPENAI_SPEECH_MODEL.fullmatch(name))


class Catalog:
    """Requests go to a subject, never by this list, so that discovery costs them no time."""

    def __init__(self, client: Client, routing: Routing) -> None:
        self.routing = routing
        self._client = client
        self._cards: list[Card] = []
        self._discovery: asyncio.Task[list[Card]] | None = None

    async def live(self) -> list[Card]:
        """Ask the workers now. Callers at the same time share one round."""
        if self._discovery is None or self._discovery.done():
            self._discovery = asyncio.create_task(self._models())
        self._cards = await asyncio.shield(self._discovery)
        return self._cards

    async def card(self, stage: str, model: str) -> Card | None:
        """The model's card as last seen."""
        return _find(self._cards, stage, model) or _find(await self.live(), stage, model)

    async def has_worker(self, stage: str, model: str) -> bool:
        return _find(await self.live(), stage, model) is not None

    async def speech_model(self, name: str) -> str:
        """The served name that a request's `model` stands for."""
        if name in self.routing.model_aliases:
            return self.routing.model_aliases[name]
        if name and not (is_openai_model(name) and not _find(self._cards, "tts", name)):
            return name
        default = self.routing.default_speech or self._first("tts", self._cards)
        if default := default or self._first("tts", await self.live()):
            return default
        raise OmnibusError("no_worker", "No speech model has a worker.")

    async def absence(self, asked_for: str, model: str) -> OmnibusError:
        """The error for a request that no worker took: down for now, or a name that we do not know."""
        live = [card.name for card in await self.live()]
        known = [*live, *self.routing.expected]
        chosen_by_us = asked_for != model
        if not live or chosen_by_us or model_token(model) in map(model_token, known):
            return OmnibusError("no_worker", f"No worker is serving {quoted(model)} now.", "model")
        message = f"model: There is no model {quoted(model)}. Choose from: {listed(known)}."
        return OmnibusError("model_not_found", message, "model")

    async def check_health(self) -> None:
        """Raise unless every expected model has a worker, or with none expected, any model has."""
        cards = await self.live()
        if self._missing(cards) or not cards:
            cards = await self._models(_SECOND_LOOK_SECONDS)
        if missing := self._missing(cards):
            raise OmnibusError("no_worker", f"No worker is serving: {listed(missing)}.")
        if not cards:
            raise OmnibusError("no_worker", "No model has a worker.")

    async def _models(self, seconds: float = 0.1) -> list[Card]:
        return [card for card in await self._client.discover(seconds) if card.is_model]

    def _missing(self, cards: list[Card]) -> set[str]:
        return set(self.routing.expected) - {card.name for card in cards}

    def _first(self, stage: str, cards: list[Card]) -> str | None:
        names = [card.name for card in cards if card.stage == stage]
        return next((name for name in (*self.routing.expected, *names) if name in names), None)


def _find(cards: list[Card], stage: str, model: str) -> Card | None:
    token = model_token(model)
    return next((card for card in cards if card.stage == stage and model_token(card.name) == token), None)
