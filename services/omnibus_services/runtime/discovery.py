"""Answers NATS's service discovery with a worker's card.

nats-py's own `micro` replies to any subject, and fixes its metadata at the start. This module replies only to
inboxes, and reports the current load.
"""

import json
from collections.abc import Callable
from importlib.metadata import version

from nats.aio.msg import Msg
from nats.aio.subscription import Subscription

from omnibus.protocol.cards import Card
from omnibus.protocol.subjects import is_inbox
from omnibus.transport.broker import Broker


async def advertise(
    broker: Broker, namespace: str, card: Card, update: Callable[[Card], None] = lambda _: None
) -> list[Subscription]:
    """Answer with the card, which `update` first brings up to date."""
    identity = {"name": namespace, "id": card.id, "version": version("omnibus-serve")}

    async def answer(message: Msg) -> None:
        if not is_inbox(message.reply):
            return
        update(card)
        verb = message.subject.split(".")[1].lower()
        reply: dict[str, object] = {
            **identity,
            "type": f"io.nats.micro.v1.{verb}_response",
            "metadata": card.to_metadata(),
        }
        if verb == "info":
            endpoint = {"name": card.stage, "subject": card.subject, "queue_group": namespace}
            reply |= {"description": f"{card.name} ({card.stage})", "endpoints": [endpoint]}
        await broker.publish(message.reply, json.dumps(reply).encode())

    scopes = ("", f".{namespace}", f".{namespace}.{identity['id']}")
    return [
        await broker.subscribe(f"$SRV.{verb}{scope}", answer) for verb in ("PING", "INFO") for scope in scopes
    ]
