"""Admission control limits a worker's running jobs and orders its waiting requests."""

import asyncio
from dataclasses import dataclass, field

from omnibus.errors import OmnibusError
from omnibus.protocol.cards import Load

# A free admission slot waits this long for the shared queue to name the oldest request of all replicas. It
# then goes to the oldest local request, so only the order depends on JetStream.
_TICKET_WAIT_SECONDS = 0.05


@dataclass(eq=False)
class AdmissionSlot:
    """Represents a request's right to run, which it either holds or is waiting for."""

    control: str
    admitted: asyncio.Event = field(default_factory=asyncio.Event)
    has_ticket: bool = False  # The request has a ticket in the shared queue.
    ticket_taken: bool = False  # A worker has pulled that ticket, and will acknowledge it.


class Admission:
    def __init__(self, max_jobs: int, max_queue: int) -> None:
        self.load = Load(running=0, queued=0, max_jobs=max_jobs, max_queue=max_queue)
        self.waiting: dict[str, AdmissionSlot] = {}  # The keys are control subjects, oldest first.
        self.has_capacity = asyncio.Event()
        self.has_capacity.set()
        self._timer: asyncio.TimerHandle | None = None

    def enter(self, slot: AdmissionSlot, moved: bool) -> None:
        """Admit or queue a request. One that `moved` here was already accepted, and is never refused."""
        load = self.load
        if slot.admitted.is_set():
            return
        if not moved and load.running + load.queued >= load.max_jobs + load.max_queue:
            raise OmnibusError("overloaded", "The worker and its queue are full. Try again shortly.")
        self.waiting[slot.control] = slot
        self._admit_waiting()

    def admit(self, slot: AdmissionSlot) -> None:
        """Admit a request ahead of the local order, because its ticket came up. There must be capacity."""
        self._admit(slot)
        self._admit_waiting()

    def leave(self, slot: AdmissionSlot) -> None:
        if slot.admitted.is_set():
            slot.admitted.clear()
            self.load.running -= 1
        elif self.waiting.get(slot.control) is slot:
            del self.waiting[slot.control]
        self._admit_waiting()

    def _admit(self, slot: AdmissionSlot) -> None:
        self.waiting.pop(slot.control, None)
        self.load.running += 1
        slot.admitted.set()

    def _admit_waiting(self, wait_for_tickets: bool = True) -> None:
        while self.waiting and self.load.running < self.load.max_jobs:
            oldest = next(iter(self.waiting.values()))
            if wait_for_tickets and oldest.has_ticket:
                break
            self._admit(oldest)
        self.load.queued = len(self.waiting)
        if self.load.running < self.load.max_jobs:
            self.has_capacity.set()
        else:
            self.has_capacity.clear()
        if self.waiting and self.has_capacity.is_set():
            self._timer = self._timer or asyncio.get_running_loop().call_later(
                _TICKET_WAIT_SECONDS, self._admit_waiting, False
            )
        elif self._timer:
            self._timer.cancel()
            self._timer = None
