"""Runs jobs on a worker's device threads, earliest deadline first."""

import asyncio
import threading
import time
import traceback
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextvars import Context, copy_context
from dataclasses import dataclass, field
from enum import IntEnum, auto
from functools import partial
from typing import Any

from omnibus.errors import OmnibusError
from omnibus.protocol.frames import Audio, End, Frame
from omnibus_services.runtime.device_share import DeviceShare
from omnibus_services.runtime.device_threads import start_device_thread
from omnibus_services.runtime.jobs import (
    AGAIN,
    Batched,
    Call,
    Job,
    Listener,
    Parallel,
    Part,
    Until,
    Wait,
    run_calls,
)
from omnibus_services.runtime.metrics import batch_sizes
from omnibus_services.runtime.service import Frames
from omnibus_services.runtime.watchdog import WatchedCall, watch_call
from omnibus_services.runtime.workload import Workload, current_workload

# A new stream starts when every playing stream has this much audio buffered. A model that starts faster may
# set a lower value.
HEADROOM_SECONDS = 0.5
# A new stream is also due once it has waited this long.
MAX_START_DELAY_SECONDS = 3.0
# A new stream's first decode step waits this long at most for the prefill of others that arrived with it.
PREFILL_WAIT_SECONDS = 0.015
# A job without a listener is due this long after its last call, or as long as that call took if longer.
OFFLINE_DEADLINE_SECONDS = 0.25
# A job pauses at this many unsent frames. With a limit of one, it would lose its turn at every frame.
MAX_UNSENT = 2
# A call that shows no progress for this long has hung. A large model on a CPU can take minutes.
MAX_CALL_SECONDS = 600.0
_POLL_SECONDS = 0.05

Step = Callable[[], Call | Wait | Until | Frame]


class _Rank(IntEnum):
    """Jobs run in this order, and by deadline within each rank."""

    DUE = auto()
    YIELDING = auto()  # This is long work that owes short work device time.
    BUFFERED = auto()  # This is a stream whose listener has audio to spare.


@dataclass(eq=False)
class _Task:
    """Holds the scheduler's state for one job."""

    job: Job
    listener: Listener | None
    loop: asyncio.AbstractEventLoop
    outbox: asyncio.Queue[Frame | Wait | Exception | None] = field(default_factory=asyncio.Queue)
    # The job runs in the request's context, for its log and its metrics.
    context: Context = field(default_factory=copy_context)
    workload: Workload = field(default_factory=lambda: current_workload.get() or Workload())
    closed: asyncio.Event = field(default_factory=asyncio.Event)
    # A job is at one of these, or at none of them during a `Wait`.
    step: Step | None = None  # A device thread advances the generator with this.
    call: Call | None = None
    until: Until | None = None
    on_device: bool = False
    resumed_at: float = 0.0
    due_at: float = 0.0  # This is the deadline of a job without a listener.
    unsent: int = 0
    cancelled: bool = False
    has_decoded: bool = False
    holds_slot: bool = False

    @property
    def awaits_first_audio(self) -> bool:
        return self.listener is not None and self.listener.underrun_at is None

    def deadline(self, now: float, headroom: float) -> float:
        if self.listener is None:
            return self.due_at
        if self.listener.underrun_at is None:
            return min(now + headroom, self.resumed_at + MAX_START_DELAY_SECONDS)
        return self.listener.underrun_at

    def post(self, item: Frame | Wait | Exception | None) -> None:
        self.loop.call_soon_threadsafe(self.outbox.put_nowait, item)


class Scheduler:
    def __init__(
        self,
        threads: int = 1,
        cache_slots: int | None = None,
        headroom: float = HEADROOM_SECONDS,
        max_call_seconds: float = MAX_CALL_SECONDS,
    ) -> None:
        """Start the device threads.

        `cache_slots` is how many jobs the model has memory for. Further jobs wait in order for a slot.
        """
        self._headroom = headroom
        self._max_call_seconds = max_call_seconds
        self._free_slots = asyncio.Semaphore(cache_slots) if cache_slots else None
        self._jobs_without_slot = 0
        self._jobs_without_memory = 0
        self._share = DeviceShare()
        self._tasks: list[_Task] = []  # The order of arrival breaks ties.
        self._threads = threads  # This leaves out those that are lent to a parallel call.
        self._parts: list[Callable[[], None]] = []  # These wait for the threads that were lent.
        self._changed = threading.Condition()
        for number in range(threads):
            start_device_thread(self._device_loop, f"device-{number}")

    async def run(self, job: Job, listener: Listener | None = None) -> Frames:
        """Yield a job's frames. The job runs only while they are consumed, and is closed with this."""
        task = _Task(job, listener, asyncio.get_running_loop())
        await self._take_slot(task)
        with self._changed:
            self._tasks.append(task)
        try:
            self._resume(task, None)
            while (item := await task.outbox.get()) is not None:
                if isinstance(item, Exception):
                    raise item
                if isinstance(item, Wait):
                    value = await item.on()
                    await self._take_slot(task)
                    self._resume(task, value)
                    continue
                yield item
                with self._changed:
                    task.unsent -= 1
                    self._changed.notify()
        finally:
            with self._changed:
                if task.on_device and task.call and task.call.abort:
                    task.call.abort()
                task.cancelled = True
                self._changed.notify()
            await task.closed.wait()

    def needs_slot_of(self, workload: Workload | None) -> bool:
        """Return whether this request is suspended while another waits for room in the KV cache."""
        return workload is not None and workload.suspended and self._is_short_of_memory

    @property
    def _is_short_of_memory(self) -> bool:
        return self._jobs_without_slot > 0 or self._jobs_without_memory > 0

    async def _take_slot(self, task: _Task) -> None:
        if self._free_slots:
            waiting = 1 if self._free_slots.locked() else 0
            with self._changed:
                self._jobs_without_slot += waiting
                self._changed.notify()
            try:
                task.holds_slot = await self._free_slots.acquire()
            finally:
                self._jobs_without_slot -= waiting

    def _free_slot(self, task: _Task) -> None:
        if self._free_slots and task.holds_slot:
            task.holds_slot = False
            task.loop.call_soon_threadsafe(self._free_slots.release)

    def _runnable(self) -> list[_Task]:
        """A suspended job whose memory is needed runs on to its next `Wait`, and its frames are buffered."""
        self._jobs_without_memory = 0
        for task in self._tasks:
            if task.until and task.until.condition():
                task.until, task.step = None, partial(task.job.send, None)
            elif task.until:
                self._jobs_without_memory += 1
        return [
            task
            for task in self._tasks
            if not task.on_device
            and (
                task.cancelled
                or (
                    (task.call or task.step)
                    and (task.unsent < MAX_UNSENT or self.needs_slot_of(task.workload))
                )
            )
        ]

    def _urgency(self, task: _Task, now: float, delays: dict[str, float]) -> tuple[_Rank, float]:
        deadline = task.deadline(now, self._headroom)
        if task.listener and deadline > now + self._headroom:
            return _Rank.BUFFERED, deadline
        rank = _Rank.YIELDING if self._share.must_yield(task.workload) else _Rank.DUE
        return rank, deadline + delays.get(task.workload.caller, 0)

    def _resume(self, task: _Task, value: Any) -> None:
        with self._changed:
            task.step = partial(task.job.send, value)
            task.resumed_at = time.monotonic()
            task.due_at = task.resumed_at + OFFLINE_DEADLINE_SECONDS
            self._changed.notify()

    def _device_loop(self) -> None:
        while True:
            self._run_next()

    def _run_next(self) -> None:
        """Nothing of a batch outlives this, since the thread may then wait for hours."""
        with self._changed:
            work = self._schedule()
        work()

    def _schedule(self) -> Callable[[], None]:
        """Wait for this thread's next work: a part of another thread's call, or else the next jobs."""
        while not self._parts:
            if runnable := self._runnable():
                # Advancing a generator is quick, and lets the job end or join a batch.
                if batch := [task for task in runnable if task.step or task.cancelled]:
                    calls = []
                else:
                    batch = self._most_urgent_batch(runnable)
                    calls = [task.call for task in batch if task.call]
                for task in batch:
                    task.on_device = True
                if len(batch) < len(runnable):
                    self._changed.notify()
                return partial(self._run_jobs, batch, calls)
            # Nothing signals that admission control has suspended a job.
            self._changed.wait(_POLL_SECONDS if self._is_short_of_memory else None)
        return self._parts.pop()

    def _run_jobs(self, batch: list[_Task], calls: list[Call]) -> None:
        with watch_call(self._max_call_seconds) as watched:
            for task in self._run_calls(batch, calls, watched) if calls else batch:
                self._advance(task)

    def _run_parallel(self, operation: Parallel, argument: Any) -> list[Any]:
        """Share a call with the threads that no job wants. Their time is charged to nobody."""
        with self._changed:
            wanted = len(self._runnable()) + sum(task.on_device for task in self._tasks)
            parts = operation.split(argument, 1 + max(self._threads - wanted, 0))
            results: list[Future[Any]] = [Future() for _ in parts]
            own, *others = (partial(_run_part, *each) for each in zip(parts, results, strict=True))
            self._threads -= len(others)
            self._parts += others
            self._changed.notify(len(others))
        own()
        wait(results)
        with self._changed:
            self._threads += len(others)
        return [result.result() for result in results]

    def _most_urgent_batch(self, runnable: list[_Task]) -> list[_Task]:
        """Pick the job with the earliest deadline, and the jobs that can share its call."""
        now = time.monotonic()
        delays = self._share.delays([task.workload for task in self._tasks])
        runnable.sort(key=lambda task: self._urgency(task, now, delays))
        first = runnable[0]
        # A stream that needs several steps for its first audio, as with a delay pattern, always waits.
        if first.awaits_first_audio and (first.has_decoded or now < first.resumed_at + PREFILL_WAIT_SECONDS):
            newcomers = (task for task in runnable if task.awaits_first_audio and not task.has_decoded)
            first = next((task for task in newcomers if not _is_decode(task.call)), first)
        if not (first.call and isinstance(operation := first.call.operation, Batched)):
            return [first]
        key = first.call.key
        batch = [
            task
            for task in runnable
            if (call := task.call) and call.operation is operation and call.key == key
        ]
        del batch[operation.max_batch :]
        if not operation.prefill:
            for task in batch:
                task.has_decoded = True
        return batch

    def _run_calls(self, batch: list[_Task], calls: list[Call], watched: WatchedCall) -> list[_Task]:
        """Run one batch, and return the jobs that have a result."""
        if _is_decode(calls[0]) and (sizes := batch[0].context.get(batch_sizes)):
            sizes.observe(len(batch))
        if isinstance(operation := calls[0].operation, Parallel):
            calls = [Call(partial(self._run_parallel, operation), calls[0].argument)]
        started = time.monotonic()
        outcomes = _run_batch(calls, partial(self._report, batch[0], watched))
        now = time.monotonic()
        due_at = now + max(OFFLINE_DEADLINE_SECONDS, now - started)
        with self._changed:
            workloads = [task.workload for task in batch]
            self._share.record_call(workloads, now - started, is_stream=batch[0].listener is not None)
            for task, outcome in zip(batch, outcomes, strict=True):
                task.due_at = due_at
                if outcome is AGAIN:
                    task.on_device = False
                else:
                    resume = task.job.throw if isinstance(outcome, Exception) else task.job.send
                    task.call, task.step = None, partial(resume, outcome)
            return [task for task in batch if task.step]

    def _report(self, task: _Task, watched: WatchedCall, frame: Frame) -> None:
        watched.seconds = 0
        with self._changed:
            if task.cancelled:
                raise OmnibusError("cancelled", "The request was cancelled.")
            task.unsent += 1
            task.post(frame)

    def _advance(self, task: _Task) -> None:
        """Run a job to its next yield, or to its end."""
        item = None
        try:
            if task.step and not task.cancelled:
                item = task.context.run(task.step)
            # Close the job now, so that its end never waits for another job's call.
            if item is None or isinstance(item, End):
                task.job.close()
        except StopIteration:
            pass
        except Exception as error:
            task.post(error)
        with self._changed:
            task.on_device, task.step = False, None
            if item is None or isinstance(item, End):
                self._tasks.remove(task)
                self._share.keep_only([other.workload for other in self._tasks])
                self._free_slot(task)
                task.post(item)
                task.post(None)
                task.loop.call_soon_threadsafe(task.closed.set)
            elif isinstance(item, Call):
                task.call = item
            elif isinstance(item, Until):
                task.until = item
            elif isinstance(item, Wait):
                self._free_slot(task)
                task.post(item)
            else:
                if isinstance(item, Audio) and task.listener:
                    task.listener.add_audio(item.seconds)
                task.step = partial(task.job.send, None)
                task.unsent += 1
                task.post(item)


def _is_decode(call: Call | None) -> bool:
    return call is not None and isinstance(call.operation, Batched) and not call.operation.prefill


def _run_part(part: Part, result: Future[Any]) -> None:
    try:
        result.set_result(part())
    except Exception as error:
        result.set_exception(error)


def _run_batch(calls: list[Call], report: Callable[[Frame], None]) -> list[Any]:
    """Run one batch, and return the result or the exception of each call."""
    operation = calls[0].operation
    try:
        return [result for _, result in zip(calls, run_calls(calls, report), strict=True)]
    except Exception as error:
        # The tensors in these stack frames may be what filled the device.
        traceback.clear_frames(error.__traceback__)
        if not (len(calls) > 1 and isinstance(operation, Batched) and operation.stateless):
            return [error] * len(calls)
    return [_run_batch([call], report)[0] for call in calls]
