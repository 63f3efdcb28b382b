"""Which model a request means, and why there is no worker for it."""

import asyncio
from dataclasses import dataclass, field

from omnibus import Card, Client, OmnibusError
from omnibus.errors import format_list, invalid_field, quote_text
from omnibus.protocol.cards import missing
from omnibus.protocol.kinds import Kind
from omnibus.protocol.subjects import model_token

# A busy worker may miss the first round of discovery, and is not to be called missing for that.
_SECOND_LOOK_SECONDS = 0.4


@dataclass(frozen=True)
class ModelRouting:
    """What a stack file tells the gateway."""

    expected: tuple[str, ...] = ()
    defaults: dict[str, str] = field(default_factory=dict)  # by the name of a kind
    model_aliases: dict[str, str] = field(default_factory=dict)
    voice_aliases: dict[str, str] = field(default_factory=dict)


class Catalog:
    """Requests go to a subject, never by this list, so that discovery costs them no time."""

    def __init__(self, client: Client, routing: ModelRouting) -> None:
        self.routing = routing
        self._client = client
        self._cards: list[Card] = []
        self._ever_seen = set(routing.expected)
        self._discovery: asyncio.Task[list[Card]] | None = None

    async def live(self) -> list[Card]:
        """Ask the workers now. Callers at the same time share one round."""
        if self._discovery is None or self._discovery.done():
            self._discovery = asyncio.create_task(self._models())
        self._cards = await asyncio.shield(self._discovery)
        self._ever_seen |= {card.name for card in self._cards}
        return self._cards

    async def card(self, kind: Kind, model: str) -> Card | None:
        """The model's card as last seen."""
        return _find(self._cards, kind, model) or _find(await self.live(), kind, model)

    def label(self, model: str) -> str:
        """For metrics, which must not grow by every name that a caller makes up."""
        return model if model in self._ever_seen else "unknown"

    async def has_worker(self, kind: Kind, model: str) -> bool:
        return _find(await self.live(), kind, model) is not None

    async def model(self, kind: Kind, name: str) -> str:
        """The served name that a request's `model` stands for."""
        if name in self.routing.model_aliases:
            return self.routing.model_aliases[name]
        if name and not (kind.is_openai_name(name) and not _find(self._cards, kind, name)):
            return name
        default = self.routing.defaults.get(kind.name) or self._first(kind, self._cards)
        if default := default or self._first(kind, await self.live()):
            return default
        raise OmnibusError("no_worker", kind.none_running)

    async def absence(self, kind: Kind, asked_for: str, model: str) -> OmnibusError:
        """The error for a request that no worker took: down for now, of another kind, or unknown."""
        cards = await self.live()
        others = {model_token(card.name): card.stage for card in cards if not {*card.stages} & {*kind.stages}}
        fitting = [card.name for card in kind.among(cards)]
        known = [*fitting, *(name for name in self.routing.expected if model_token(name) not in others)]
        choice = f"Choose from: {format_list(known)}." if fitting else kind.none_running
        is_known = model_token(model) in map(model_token, known)
        if not is_known and (stage := others.get(model_token(model))):
            return invalid_field(
                "model", f"{quote_text(model)} is no {kind.name} model; its stage is {stage}. {choice}"
            )
        chosen_by_us = asked_for != model
        if not cards or chosen_by_us or is_known:
            return OmnibusError(
                "no_worker", f"No worker is serving the {kind.name} model {quote_text(model)} now.", "model"
            )
        return OmnibusError(
            "model_not_found", f"model: There is no model {quote_text(model)}. {choice}", "model"
        )

    async def check_health(self) -> None:
        """Raise unless every expected model has a worker, or with none expected, any model has."""
        cards = await self.live()
        if missing(self.routing.expected, cards) or not cards:
            cards = await self._models(_SECOND_LOOK_SECONDS)
        if absent := missing(self.routing.expected, cards):
            raise OmnibusError("no_worker", f"No worker is serving: {format_list(absent)}.")
        if not cards:
            raise OmnibusError("no_worker", "No model has a worker.")

    async def _models(self, seconds: float = 0.1) -> list[Card]:
        return [card for card in await self._client.discover(seconds) if card.is_model]

    def _first(self, kind: Kind, cards: list[Card]) -> str | None:
        fitting = kind.among(cards)
        names = [card.name for card in fitting if card.stage == fitting[0].stage]
        return next((name for name in (*self.routing.expected, *names) if name in names), None)


def _find(cards: list[Card], kind: Kind, model: str) -> Card | None:
    token = model_token(model)
    return next((card for card in kind.among(cards) if model_token(card.name) == token), None)
