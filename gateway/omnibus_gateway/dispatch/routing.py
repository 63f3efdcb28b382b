"""Holds what a gateway takes from its stack file, and reads that again at a reload."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass, field

from nats.aio.msg import Msg

from omnibus import Client
from omnibus.errors import SetupError
from omnibus.protocol.cards import StackInfo
from omnibus.protocol.subjects import is_inbox, routing_subject


@dataclass
class ModelRouting:
    expected: tuple[str, ...] = ()
    defaults: dict[str, str] = field(default_factory=dict)  # The keys are the names of kinds.
    model_aliases: dict[str, str] = field(default_factory=dict)
    voice_aliases: dict[str, str] = field(default_factory=dict)
    removed: set[str] = field(default_factory=set)  # A reload has taken these models out of the stack.
    reloads: int = 0

    @property
    def stack(self) -> StackInfo:
        return StackInfo(models=list(self.expected), defaults=self.defaults)

    def update(self, new: "ModelRouting") -> None:
        self.reloads += 1
        self.removed = {*self.removed, *self.expected} - {*new.expected}
        self.expected, self.defaults = new.expected, new.defaults
        self.model_aliases, self.voice_aliases = new.model_aliases, new.voice_aliases


async def connect_and_follow_reloads(
    client: Client, routing: ModelRouting, read: Callable[[], ModelRouting]
) -> None:
    """A reload first asks every gateway to `check` its file, and then to `apply` it."""

    async def answer(message: Msg) -> None:
        problem = ""
        try:
            new = await asyncio.to_thread(read)
            if message.subject.endswith(".apply"):
                routing.update(new)
        except SetupError as error:
            problem = str(error)
        if is_inbox(message.reply):
            await client.broker.publish(message.reply, problem.encode())

    await client.broker.connect_when_up()
    await client.broker.subscribe(routing_subject(client.namespace, "*"), answer)
