"""Implements the `models` service. Any manager answers, and passes the orders on to the right ones."""

import asyncio
import logging
import secrets
from collections.abc import Awaitable, Callable, Iterable
from contextlib import nullcontext, suppress
from functools import partial
from typing import TYPE_CHECKING, Any, Literal

from nats.aio.msg import Msg

from omnibus import Client, End, OmnibusError
from omnibus.errors import format_list, invalid_field, quote_text, validate_fields
from omnibus.protocol import wire
from omnibus.protocol.cards import LISTING_SECONDS, MANAGER_STAGE
from omnibus.protocol.requests.models import ModelRequest
from omnibus.protocol.subjects import is_inbox, model_token, new_job_subject, run_subject
from omnibus.protocol.worker_states import worker_states
from omnibus.suggestions import closest_name, did_you_mean
from omnibus_deploy.manager.peers import Order, discover_managers, managed_states, send_order, tell_gateways
from omnibus_services.runtime.reply_channel import ReplyChannel

if TYPE_CHECKING:
    from nats.aio.subscription import Subscription

Operation = Callable[[dict[str, Any]], Awaitable[dict[str, Any]]]
MAX_UNDER_WAY = 256

log = logging.getLogger(__name__)


class ModelsService:
    def __init__(self, client: Client) -> None:
        self._client, self._broker = client, client.broker
        self._subscriptions: list[Subscription] = []
        self._answers: set[asyncio.Task[None]] = set()
        self._under_way = 0
        self._reloading = asyncio.Lock()
        self.leads = ""  # This is the id of the reload that this manager is leading.

    async def start(self, own_subject: str, obey: Operation) -> None:
        namespace = self._client.namespace
        operations: dict[str, Operation] = {
            "list": lambda _: self._list(),
            "load": partial(self._change, "load"),
            "unload": partial(self._change, "unload"),
            "reload": lambda _: self._reload(),
        }
        subjects: dict[str, Operation] = {
            run_subject(namespace, MANAGER_STAGE, name): partial(self._within_limit, operation)
            for name, operation in operations.items()
        }
        for subject, operation in (subjects | {own_subject: obey}).items():
            receive = partial(self._on_request, operation)
            self._subscriptions.append(await self._broker.subscribe(subject, receive, queue=namespace))

    async def stop(self) -> None:
        for subscription in self._subscriptions:
            await self._broker.unsubscribe(subscription)
        for answer in self._answers:
            answer.cancel()
        await asyncio.gather(*self._answers, return_exceptions=True)

    async def _on_request(self, operation: Operation, message: Msg) -> None:
        if is_inbox(message.reply):
            self._answers.add(task := asyncio.create_task(self._answer(operation, message)))
            task.add_done_callback(self._answers.discard)

    async def _answer(self, operation: Operation, message: Msg) -> None:
        """An operation runs to its end even if its caller leaves, so that no reload stays half done."""

        async def refuse_claim(inbox: str) -> None:
            await self._broker.publish(inbox, b"")

        control = new_job_subject(self._client.namespace)
        channel = ReplyChannel(
            self._broker, message.reply, control, lambda _: None, refuse_claim, nullcontext
        )
        with suppress(OmnibusError):  # Without the broker, the caller cannot be told.
            async with channel.open():
                try:
                    await channel.send(End(result=await operation(wire.unpack(message.data))))
                except OmnibusError as error:
                    await channel.fail(error, MANAGER_STAGE)
                except Exception:
                    log.exception("A request failed.")
                    error_message = "The manager failed on this request. See its log."
                    await channel.fail(OmnibusError("internal", error_message), MANAGER_STAGE)

    async def _within_limit(self, operation: Operation, fields: dict[str, Any]) -> dict[str, Any]:
        if self._under_way >= MAX_UNDER_WAY:
            raise OmnibusError("overloaded", f"The manager has {MAX_UNDER_WAY} requests under way.")
        self._under_way += 1
        try:
            return await operation(fields)
        finally:
            self._under_way -= 1

    async def _list(self, models: Iterable[str] | None = None) -> dict[str, Any]:
        states = worker_states(await self._client.discover(LISTING_SECONDS))
        return {"workers": [each.model_dump() for each in states if models is None or each.model in models]}

    async def _change(self, order: Literal["load", "unload"], fields: dict[str, Any]) -> dict[str, Any]:
        model = validate_fields(ModelRequest, fields).model
        cards = await self._client.discover(LISTING_SECONDS)
        states, token = managed_states(cards), model_token(model)
        if not (own := [each for each in states if model_token(each.model) == token]):
            if any(card.is_model and model_token(card.name) == token for card in cards):
                raise invalid_field(
                    "model", f"{quote_text(model)} has no manager. Start its worker with --managed."
                )
            names = format_list(each.model for each in states) or "none"
            message = f"model: The stack has no model {quote_text(model)}. It has: {names}."
            message += did_you_mean(closest_name(model, [each.model for each in states]))
            raise OmnibusError("model_not_found", message, "model")
        # Other callers may be using a pipeline's models, so only loading reaches those.
        models = {own[0].model, *(own[0].parts if order == "load" else ())}
        await self._order_all(
            (each.manager, Order(order=order, id=each.id)) for each in states if each.model in models
        )
        return await self._list(models)

    async def _reload(self) -> dict[str, Any]:
        async with self._reloading:
            managers = await self._managers_once_free()
            self.leads = secrets.token_hex(8)
            try:
                await self._lead_reload(managers)
            finally:
                self.leads = ""
        return await self._list()

    async def _managers_once_free(self) -> list[str]:
        """Wait for any other reload to end, and return the managers' subjects."""
        while True:
            cards = await discover_managers(self._client)
            if not any(card.capabilities["leads"] or card.capabilities["reload"] for card in cards):
                return [card.subject for card in cards]

    async def _lead_reload(self, managers: list[str]) -> None:
        async def order_all(step: Literal["start_models", "start_pipelines", "commit", "abort"]) -> None:
            await self._order_all((manager, Order(order=step, id=self.leads)) for manager in managers)

        try:
            await order_all("start_models")
            await order_all("start_pipelines")
            if problems := await tell_gateways(self._client, "check"):
                raise OmnibusError("invalid_request", f"A gateway refused its stack: {problems[0]}")
        except OmnibusError as error:
            with suppress(OmnibusError):  # A manager that this does not reach aborts by itself.
                await order_all("abort")
            raise OmnibusError(error.code, f"Nothing was changed. {error.message}") from None
        await order_all("commit")

    async def _order_all(self, orders: Iterable[tuple[str, Order]]) -> None:
        """Wait for every order to end, and then raise the first failure."""
        sent = (send_order(self._client, manager, order) for manager, order in orders)
        for outcome in await asyncio.gather(*sent, return_exceptions=True):
            if outcome:
                raise outcome
