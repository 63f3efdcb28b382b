"""Resolves a request's model name, and explains why no worker serves it."""

import asyncio
from collections.abc import Collection, Iterable
from contextlib import suppress

from nats.aio.msg import Msg

from omnibus import Card, Client, OmnibusError
from omnibus.errors import format_list, invalid_field, quote_text
from omnibus.protocol import wire
from omnibus.protocol.cards import SERVICE_STAGES, missing_workers
from omnibus.protocol.kinds import CHAT, IMAGE, SPEECH, TRANSCRIPTION, Kind
from omnibus.protocol.subjects import model_token, replicas_subject
from omnibus.protocol.worker_states import WorkerState, worker_states
from omnibus.voice_routing import in_stack_order
from omnibus.voice_store import StoreState
from omnibus_gateway.dispatch.routing import ModelRouting

# A busy worker may miss the first round of discovery, so the health check asks again.
_RETRY_DISCOVERY_SECONDS = 0.4
# A name such as gpt-4o-transcribe fits chat's pattern too, so the narrower patterns come first.
_OPENAI_KINDS = (TRANSCRIPTION, SPEECH, IMAGE, CHAT)


class Catalog:
    """Cache the workers' cards. Requests are routed by subject, so they need not wait for discovery."""

    def __init__(self, client: Client, routing: ModelRouting) -> None:
        self.routing = routing
        self._client = client
        self._cards: list[Card] = []
        self._speech_cards: list[Card] = []  # These end with the last cards of the models that are down.
        self._new_speech_workers: set[str] = set()  # These have announced themselves, and have no card yet.
        self._ever_seen: set[str] = set()
        self._seen_tokens: set[str] = set()
        self._states: list[WorkerState] = []
        self._store_problem: str | None = None
        self._discovery: asyncio.Task[list[Card]] | None = None
        self._is_watching = False
        self._discovered_in: tuple[int, int] | None = None

    async def discover(self) -> list[Card]:
        """Ask the workers for their cards now. Concurrent callers share one round of discovery."""
        if self._discovery is None or self._discovery.done():
            self._discovery = asyncio.create_task(self._watch_and_discover())
        return await asyncio.shield(self._discovery)

    async def speech_cards(self) -> list[Card]:
        """Return the cards of every speech model seen. Run discovery only if a worker may have joined."""
        if self._new_speech_workers or self._discovered_in != self._epoch:
            await self.discover()
        return [card for card in self._speech_cards if card.name not in self.routing.removed]

    async def find_card(self, kind: Kind, model: str) -> Card | None:
        """Return the model's cached card, and run discovery if there is none."""
        cached = self._cards if self._discovered_in == self._epoch else []
        return _find_card(cached, kind, model) or _find_card(await self.discover(), kind, model)

    def metric_label(self, model: str) -> str:
        """Return the model's label for metrics. Unknown names share one, to bound the cardinality."""
        return model if model in self._ever_seen or model in self.routing.expected else "unknown"

    async def has_worker(self, kind: Kind, model: str) -> bool:
        return _find_card(await self.discover(), kind, model) is not None

    async def wake(self, models: Collection[str]) -> None:
        """Load those of the models that are unloaded, all at once. Their requests report any failure."""
        with suppress(OmnibusError):
            asleep = {card.name for card in await self.discover() if card.state == "unloaded"} & {*models}
            await asyncio.gather(
                *(self._client.models("load", name) for name in asleep), return_exceptions=True
            )

    async def knows_name(self, name: str) -> bool:
        return name in self.routing.model_aliases or await self._is_served_name(name)

    async def served_name(self, name: str) -> str:
        """Return the served name that a name stands for, where the route does not say of which kind."""
        kind = next((kind for kind in _OPENAI_KINDS if kind.is_openai_name(name)), CHAT)
        try:
            return await self.resolve_model(kind, name)
        except OmnibusError as error:
            if error.code != "no_worker":
                raise
            raise OmnibusError("model_not_found", f"model: {error.message}", "model") from None

    async def resolve_model(self, kind: Kind, name: str) -> str:
        """Return the served name that a request's `model` stands for."""
        may_be_alias = name in self.routing.model_aliases or kind.is_openai_name(name)
        if name and (not may_be_alias or await self._is_served_name(name)):
            return name
        if name in self.routing.model_aliases:
            return self.routing.model_aliases[name]
        default = kind.default_model(self._cards, self.routing.stack)
        if default := default or kind.default_model(await self.discover(), self.routing.stack):
            return default
        raise OmnibusError("no_worker", kind.no_worker_message)

    async def explain_no_worker(self, kind: Kind, requested_model: str, model: str) -> OmnibusError:
        """Say why no worker took a request: the model is down, of another kind, or unknown."""
        cards = await self.discover()
        other_stages = {
            model_token(card.name): card.stage for card in cards if not {*card.stages} & {*kind.stages}
        }
        matching = [card.name for card in kind.filter_cards(cards)]
        known = [
            *matching,
            *(name for name in self.routing.expected if model_token(name) not in other_stages),
        ]
        advice = f"Choose from: {format_list(known)}." if matching else kind.no_worker_message
        is_known = model_token(model) in map(model_token, known)
        if not is_known and (stage := other_stages.get(model_token(model))):
            return invalid_field(
                "model", f"{quote_text(model)} is no {kind.name} model; its stage is {stage}. {advice}"
            )
        resolved_by_gateway = requested_model != model
        if not cards or resolved_by_gateway or is_known or model_token(model) in self._served_tokens:
            message = f"No worker is serving the {kind.name} model {quote_text(model)} now."
            return OmnibusError("no_worker", message + self.why_down([model]), "model")
        if not matching:  # The caller may mean a model of another kind, as a chat with an image model does.
            advice = f"The stack runs: {format_list(card.name for card in cards)}. {advice}"
        return OmnibusError(
            "model_not_found", f"model: There is no model {quote_text(model)}. {advice}", "model"
        )

    async def check_health(self) -> None:
        """Raise unless every expected model has a worker, and the broker can keep voices.

        If none is expected, any one model will do.
        """
        cards = await self.discover()
        if missing_workers(self.routing.expected, cards) or not cards:
            cards = await self._discover_models(_RETRY_DISCOVERY_SECONDS)
        if absent := missing_workers(self.routing.expected, cards):
            raise OmnibusError(
                "no_worker", f"No worker is serving: {format_list(absent)}.{self.why_down(absent)}"
            )
        if not cards:
            raise OmnibusError("no_worker", "No model has a worker.")
        if self._store_problem:
            raise OmnibusError("broker_unavailable", self._store_problem)

    def why_down(self, models: Iterable[str]) -> str:
        """The reason for a failure may name files, so callers without a key are told only the state."""
        tokens = {model_token(model.partition(" (")[0]) for model in models}
        words = {"starting": "is still starting", "failed": "has failed to start: see `omnibus models list`"}
        down = [each for each in self._states if each.state in words and model_token(each.model) in tokens]
        return "".join(dict.fromkeys(f" {each.model} {words[each.state]}." for each in down))

    @property
    def _epoch(self) -> tuple[int, int]:
        """The cached cards are out of date once this changes."""
        return self._client.broker.outages, self.routing.reloads

    @property
    def _served_tokens(self) -> set[str]:
        expected, removed = (
            {*map(model_token, names)} for names in (self.routing.expected, self.routing.removed)
        )
        return expected | (self._seen_tokens - removed)

    async def _is_served_name(self, name: str) -> bool:
        """Return whether the stack has the name, or a worker serves it or has served it."""
        if self._discovered_in != self._epoch:
            await self.discover()
        return model_token(name) in self._served_tokens

    async def _watch_and_discover(self) -> list[Card]:
        """Discovery finds the workers that are there. A later one announces itself before it serves."""
        broker, epoch = self._client.broker, self._epoch
        if not self._is_watching:
            await broker.subscribe(replicas_subject(self._client.namespace, "*", "*"), self._on_announcement)
            self._is_watching = True
        announced = set(self._new_speech_workers)
        self._cards = cards = await self._discover_models()
        self._discovered_in = epoch
        self._ever_seen |= {card.name for card in cards}
        self._seen_tokens |= {model_token(card.name) for card in cards}
        self._new_speech_workers -= announced | {card.id for card in cards}
        live, names = in_stack_order(SPEECH.filter_cards(cards)), {card.name for card in cards}
        self._speech_cards = [*live, *(card for card in self._speech_cards if card.name not in names)]
        return cards

    async def _on_announcement(self, message: Msg) -> None:
        *_, stage, token = message.subject.split(".")
        if stage not in SERVICE_STAGES:
            self._seen_tokens.add(token)
        if stage in SPEECH.stages:
            with suppress(OmnibusError):
                card_id = str(wire.unpack(message.data).get("replica"))
                if all(card.id != card_id for card in self._speech_cards):
                    self._new_speech_workers.add(card_id)

    async def _discover_models(self, seconds: float = 0.1) -> list[Card]:
        cards = await self._client.discover(seconds)
        self._states = worker_states(cards)
        self._store_problem = StoreState.from_cards(cards).problem
        return [card for card in cards if card.is_model]


def _find_card(cards: list[Card], kind: Kind, model: str) -> Card | None:
    # During a reload, the newest worker is the one that stays.
    token, newest_first = model_token(model), sorted(cards, key=lambda card: -card.started)
    return next((card for card in kind.filter_cards(newest_first) if model_token(card.name) == token), None)
