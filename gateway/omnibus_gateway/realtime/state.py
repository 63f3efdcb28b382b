"""Holds what the parts of a session share."""

import asyncio
from collections.abc import Coroutine
from dataclasses import dataclass
from typing import Any

from omnibus_gateway.realtime.conversation import Conversation
from omnibus_gateway.realtime.models import Models
from omnibus_gateway.realtime.outbox import Outbox
from omnibus_gateway.realtime.settings import Settings
from omnibus_gateway.responses.sockets import Backlog

_TASK_BYTES = 4096


@dataclass
class SessionState:
    settings: Settings
    conversation: Conversation
    models: Models
    outbox: Outbox
    backlog: Backlog
    tasks: asyncio.TaskGroup

    def start_work(self, work: Coroutine[Any, Any, None], size: int = 0) -> asyncio.Task[None]:
        """Run work that holds `size` bytes. Until it ends, the socket is not idle."""
        task = self.tasks.create_task(work)
        self.backlog.add(size + _TASK_BYTES)
        task.add_done_callback(lambda _: self.backlog.remove(size + _TASK_BYTES))
        return task
