"""How many jobs a worker runs, and which of those that it holds is next."""

import asyncio
from dataclasses import dataclass, field

from omnibus.errors import OmnibusError
from omnibus.protocol.cards import Load

# A free slot waits this long for the shared queue to name the oldest request of all replicas. Then it
# goes to the oldest here, so nothing depends on JetStream but the order.
_QUEUE_SECONDS = 0.05


@dataclass(eq=False)
class AdmissionSlot:
    """A request's claim on a slot."""

    control: str
    admitted: asyncio.Event = field(default_factory=asyncio.Event)
    has_ticket: bool = False  # in the shared queue
    redeemed: bool = False  # a worker has taken that ticket, and so disposes of it


class Admission:
    def __init__(self, max_jobs: int, max_queue: int) -> None:
        self.load = Load(running=0, queued=0, max_jobs=max_jobs, max_queue=max_queue)
        self.held: dict[str, AdmissionSlot] = {}  # by control subject, the oldest first
        self.room = asyncio.Event()
        self.room.set()
        self._timer: asyncio.TimerHandle | None = None

    def enter(self, place: AdmissionSlot, moved: bool) -> None:
        """Admit or hold a request. One that has `moved` here was accepted before, and is never refused."""
        load = self.load
        if place.admitted.is_set():
            return
        if not moved and load.running + load.queued >= load.max_jobs + load.max_queue:
            raise OmnibusError("overloaded", "The worker and its queue are full. Try again shortly.")
        self.held[place.control] = place
        self._fill()

    def admit(self, place: AdmissionSlot) -> None:
        """Out of its turn here, since its ticket has come. There must be room."""
        self._admit(place)
        self._fill()

    def leave(self, place: AdmissionSlot) -> None:
        if place.admitted.is_set():
            place.admitted.clear()
            self.load.running -= 1
        elif self.held.get(place.control) is place:
            del self.held[place.control]
        self._fill()

    def _admit(self, place: AdmissionSlot) -> None:
        self.held.pop(place.control, None)
        self.load.running += 1
        place.admitted.set()

    def _fill(self, patient: bool = True) -> None:
        while self.held and self.load.running < self.load.max_jobs:
            oldest = next(iter(self.held.values()))
            if patient and oldest.has_ticket:
                break
            self._admit(oldest)
        self.load.queued = len(self.held)
        if self.load.running < self.load.max_jobs:
            self.room.set()
        else:
            self.room.clear()
        if self.held and self.room.is_set():
            self._timer = self._timer or asyncio.get_running_loop().call_later(
                _QUEUE_SECONDS, self._fill, False
            )
        elif self._timer:
            self._timer.cancel()
            self._timer = None
