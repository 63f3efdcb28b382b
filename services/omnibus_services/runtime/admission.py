"""Admission control limits a worker's running jobs, and shares them fairly between its callers."""

import asyncio
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field

from omnibus.errors import OmnibusError
from omnibus.protocol.cards import Load
from omnibus_services.runtime.workload import Workload

# A free admission slot waits this long for the shared queue to name the oldest request of all replicas. It
# then goes to the next local request, so only the order depends on JetStream.
_TICKET_WAIT_SECONDS = 0.05
# A job that has waited this long for its caller is paused.
_PAUSE_SECONDS = 0.05
# A request first leaves an idle replica this long to claim it, and then tries to preempt a job at intervals.
_FIRST_PREEMPTION_SECONDS, _PREEMPTION_SECONDS = 0.02, 0.25
# A job that was preempted runs for at least this long when it resumes, so it always makes progress.
_QUANTUM_SECONDS = 1.0
_MUCH_LONGER = 4
# Suspended jobs keep their requests in memory. Each counts for at least `_JOB_BYTES`.
MAX_SUSPENDED_BYTES, _JOB_BYTES = 512 * 2**20, 2**20


def overloaded() -> OmnibusError:
    return OmnibusError("overloaded", "The model's workers and their queues are full. Try again shortly.")


@dataclass(eq=False)
class AdmissionSlot:
    """Represents a request's right to run, which it holds, is waiting for, or has given up for now."""

    control: str
    workload: Workload = field(default_factory=Workload)
    request_bytes: int = 0
    is_uploading: bool = False  # The request comes in parts, and they have not all arrived.
    evict: Callable[[OmnibusError], None] = lambda _: None  # This ends the request, to make room.
    admitted: asyncio.Event = field(default_factory=asyncio.Event)
    has_ticket: bool = False  # The request has a ticket in the shared queue.
    ticket_taken: bool = False  # A worker has pulled that ticket, and will acknowledge it.
    turn: int = 0  # Waiting requests run in this order, which is round robin over their callers.
    started_at: float | None = None
    preempted: bool = False
    protected_until: float = 0.0
    underrun_at: float = 0.0  # Its listener's buffer runs out then.


class Admission:
    def __init__(self, max_jobs: int, max_queue: int) -> None:
        self.load = Load(running=0, queued=0, max_jobs=max_jobs, max_queue=max_queue)
        self.has_capacity = asyncio.Event()
        # The keys are control subjects, oldest first. A waiting request that has started resumes first.
        self.waiting: dict[str, AdmissionSlot] = {}
        self._paused: dict[str, AdmissionSlot] = {}
        self._running: set[AdmissionSlot] = set()
        self._checking: set[AdmissionSlot] = set()  # The stage has yet to accept these requests.
        self._turn = 0
        self._timer: asyncio.TimerHandle | None = None
        self._admit_waiting()

    @property
    def is_full(self) -> bool:
        present = len(self._running) + len(self.waiting) + len(self._checking)
        return present >= self.load.max_jobs + self.load.max_queue

    def enter(self, slot: AdmissionSlot, was_queued: bool) -> None:
        """Give a request a place before any work is done on it. One that `was_queued` elsewhere keeps one."""
        if slot.admitted.is_set():
            return
        queued = [*self._checking, *(other for other in self.waiting.values() if other.started_at is None)]
        own_turns = (other.turn for other in queued if other.workload.caller == slot.workload.caller)
        slot.turn = 1 + max([self._turn, *own_turns])
        if self.is_full and not was_queued:
            # One caller's backlog must not keep the others out, so its last request gives way.
            last = max(queued, key=lambda other: other.turn, default=slot)
            if last.turn <= slot.turn:
                raise overloaded()
            self.leave(last)
            last.evict(overloaded())
        self._checking.add(slot)

    def enqueue(self, slot: AdmissionSlot) -> None:
        """Admit or queue a request that has been accepted, or a paused job that can go on."""
        if slot in self._checking or self._paused.get(slot.control) is slot:
            self._remove(slot)
            self.waiting[slot.control] = slot
            self._admit_waiting()

    async def wait(self, slot: AdmissionSlot, may_move: bool = False) -> None:
        """Return once the request holds an admission slot. Another replica can claim one that `may_move`."""
        self.enqueue(slot)
        seconds = _FIRST_PREEMPTION_SECONDS if may_move else 0
        while not slot.admitted.is_set():
            with suppress(TimeoutError):
                async with asyncio.timeout(seconds):
                    await slot.admitted.wait()
            if self.waiting.get(slot.control) is slot and not self.has_capacity.is_set():
                self._preempt_for(slot)
            seconds = _PREEMPTION_SECONDS

    @contextmanager
    def idle(self, slot: AdmissionSlot) -> Iterator[None]:
        """Pause the job if this block, in which it waits for its caller, lasts. `wait` resumes it."""
        if slot.workload.is_live:
            yield
            return
        timer = asyncio.get_running_loop().call_later(_PAUSE_SECONDS, self._pause, slot)
        try:
            yield
        finally:
            timer.cancel()

    def admit(self, slot: AdmissionSlot) -> None:
        """Admit a request ahead of the local order, because its ticket came up. There must be capacity."""
        self._admit(slot)
        self._admit_waiting()

    def leave(self, slot: AdmissionSlot) -> None:
        self._remove(slot)
        self._admit_waiting()

    def _remove(self, slot: AdmissionSlot) -> None:
        slot.admitted.clear()
        self._running.discard(slot)
        self._checking.discard(slot)
        for slots in (self.waiting, self._paused):
            if slots.get(slot.control) is slot:
                del slots[slot.control]

    def _admit(self, slot: AdmissionSlot) -> None:
        self._remove(slot)
        self._running.add(slot)
        # A request that jumps the queue does not end the turn of those that it passes.
        turns = (other.turn for other in self.waiting.values() if other.started_at is None)
        self._turn = max(self._turn, min([slot.turn, *turns]))
        now = time.monotonic()
        slot.started_at = slot.started_at or now
        slot.protected_until = now + _QUANTUM_SECONDS if slot.preempted else now
        slot.preempted = slot.workload.suspended = False
        slot.admitted.set()

    def _admit_waiting(self, wait_for_tickets: bool = True) -> None:
        while self.waiting and len(self._running) < self.load.max_jobs:
            first = min(self.waiting.values(), key=lambda slot: (slot.started_at is None, slot.turn))
            is_oldest = first is next(iter(self.waiting.values()))
            if wait_for_tickets and is_oldest and first.has_ticket and first.started_at is None:
                break
            self._admit(first)
        load = self.load
        load.running, load.queued, load.paused = len(self._running), len(self.waiting), len(self._paused)
        if load.running < load.max_jobs:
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

    def _pause(self, slot: AdmissionSlot) -> None:
        if slot in self._running or self.waiting.get(slot.control) is slot:
            self._suspend(slot, self._paused)
            while self._paused and self._suspended_bytes() > MAX_SUSPENDED_BYTES:
                self._remove(longest := next(iter(self._paused.values())))
                message = "The caller had paused for the longest, and the worker needed the memory."
                longest.evict(OmnibusError("caller_stalled", message))
            self._admit_waiting()

    def _preempt_for(self, slot: AdmissionSlot) -> None:
        """Take a running job's admission slot, if that is fair. The job stops at its next frame."""
        is_large_and_new = slot.request_bytes > _JOB_BYTES and slot.started_at is None
        if is_large_and_new and self._suspended_bytes() > MAX_SUSPENDED_BYTES / 2:
            return
        now, shares = time.monotonic(), Counter(other.workload.caller for other in self._running)
        victims = [job for job in self._running if job.protected_until <= now and _yields(job, slot, shares)]
        if victims:
            victim = max(
                victims,
                key=lambda job: (
                    shares[job.workload.caller],
                    job.workload.is_long,
                    job.underrun_at,
                    job.started_at,
                ),
            )
            victim.preempted = True
            self._suspend(victim, self.waiting)
            self.admit(slot)

    def _suspend(self, slot: AdmissionSlot, among: dict[str, AdmissionSlot]) -> None:
        self._remove(slot)
        slot.workload.suspended = True
        among[slot.control] = slot

    def _suspended_bytes(self) -> int:
        slots = (*self._paused.values(), *self.waiting.values())
        return sum(max(slot.request_bytes, _JOB_BYTES) for slot in slots if slot.workload.suspended)


def _yields(job: AdmissionSlot, waiter: AdmissionSlot, shares: Counter[str]) -> bool:
    """Return whether a running job must make way. `shares` counts each caller's running jobs."""
    ours, theirs = job.workload, waiter.workload
    if ours.is_live:
        return False
    if ours.caller != theirs.caller and (lead := shares[ours.caller] - shares[theirs.caller]) != 1:
        return lead > 1
    if job.is_uploading or not ours.is_long:
        return job.is_uploading and not waiter.is_uploading
    # Of two jobs of a like length the older goes on, so that a newcomer causes no gap in a playing stream.
    if waiter.started_at and job.started_at and waiter.started_at < job.started_at:
        return theirs.audio_seconds <= _MUCH_LONGER * ours.audio_seconds
    return ours.audio_seconds > _MUCH_LONGER * theirs.audio_seconds
