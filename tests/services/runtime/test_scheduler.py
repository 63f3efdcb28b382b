import asyncio
import threading
import time
import weakref
from contextlib import aclosing

import numpy as np
import pytest

from omnibus import Audio, End, Text
from omnibus_services.runtime import scheduler as scheduling
from omnibus_services.runtime.jobs import AGAIN, YIELD_SLOT, Batched, Call, Listener, Reporting, Until, Wait
from omnibus_services.runtime.scheduler import Scheduler
from omnibus_services.runtime.workload import Workload, current_workload


def once(operation, argument, key=None):
    yield Text(text=str((yield Call(operation, argument, key))))


async def collect_texts(scheduler, job, listener=None):
    return [frame.text async for frame in scheduler.run(job, listener)]


async def run_together(jobs, make_scheduler=Scheduler, **settings):
    """Run jobs that all arrive while the device is busy, so that the scheduler has the choice."""
    scheduler, busy, free = make_scheduler(**settings), threading.Event(), threading.Event()
    blocker = asyncio.create_task(collect_texts(scheduler, once(lambda _: (busy.set(), free.wait()), None)))
    await asyncio.to_thread(busy.wait)
    tasks = [asyncio.create_task(collect_texts(scheduler, *job)) for job in jobs]
    await asyncio.sleep(0.05)
    free.set()
    await blocker
    return await asyncio.gather(*tasks, return_exceptions=True)


def make_listener(seconds):
    listener = Listener()
    listener.add_audio(seconds)
    return listener


async def record_order(listeners, **settings):
    order = []
    await run_together(
        [(once(order.append, name), listener) for name, listener in listeners.items()], **settings
    )
    return order


async def test_a_new_stream_goes_after_those_running_dry_and_before_those_with_plenty():
    listeners = {
        "plenty": make_listener(60),
        "new": Listener(),
        "newer": Listener(),
        "low": make_listener(0.4),
        "dry": make_listener(0),
    }
    assert await record_order(listeners) == ["dry", "low", "new", "newer", "plenty"]


async def test_a_new_stream_does_not_wait_for_ever(monkeypatch):
    monkeypatch.setattr(scheduling, "MAX_START_DELAY_SECONDS", 0.01)
    assert await record_order({"low": make_listener(60), "new": Listener()}, headroom=120) == ["new", "low"]


async def test_jobs_without_a_listener_take_turns(monkeypatch):
    # No call overruns this on a busy machine.
    monkeypatch.setattr(scheduling, "OFFLINE_DEADLINE_SECONDS", 60)
    order = []

    def steps(name):
        for _ in range(3):
            yield Call(order.append, name)

    await run_together([(steps("a"),), (steps("b"),)])
    assert "".join(order) == "ababab"


async def test_audio_fills_the_listeners_buffer_at_the_requests_speed():
    def job():
        yield Audio(samples=np.zeros(8000 * 60), sample_rate=8000)

    listener = Listener(speed=2)
    assert len([frame async for frame in Scheduler().run(job(), listener)]) == 1
    assert 25 < listener.buffered_seconds <= 30


async def test_calls_are_batched_by_operation_and_key_up_to_the_limit():
    batches = []
    double = Batched(lambda numbers: batches.append(numbers) or [2 * n for n in numbers], 3, stateless=True)
    results = await run_together([(once(double, n, key=n == 1),) for n in range(6)])
    assert results == [[str(2 * n)] for n in range(6)]
    assert batches == [[0, 2, 3], [1], [4, 5]]


@pytest.mark.parametrize(("stateless", "failed"), [(True, [1]), (False, [0, 1, 2])])
async def test_one_bad_member_fails_alone_unless_the_operation_has_state(stateless, failed):
    invert = Batched(lambda numbers: [1 / n for n in numbers], 8, stateless)
    results = await run_together([(once(invert, n),) for n in (1, 0, 2)])
    assert [n for n, result in enumerate(results) if isinstance(result, ZeroDivisionError)] == failed


async def test_a_job_pauses_while_its_frames_are_not_taken_and_is_closed_on_the_device_thread():
    steps, closed_on = [], []

    def endless():
        try:
            while True:
                yield Text(text=str((yield Call(steps.append, threading.current_thread().name))))
        finally:
            closed_on.append(threading.current_thread().name)

    async with aclosing(Scheduler().run(endless())) as frames:
        await anext(frames)
        while len(steps) < scheduling.MAX_UNSENT:
            await asyncio.sleep(0.01)
        await asyncio.sleep(0.2)  # The job would run on during this if it could.
        assert steps == ["device-0"] * scheduling.MAX_UNSENT
    assert closed_on == ["device-0"]


async def test_a_waiting_job_leaves_the_device_to_others():
    scheduler, answer = Scheduler(), asyncio.Queue()

    def waiting():
        yield Text(text=(yield Wait(answer.get)))

    waiter = asyncio.create_task(collect_texts(scheduler, waiting()))
    assert await collect_texts(scheduler, once(len, "abc")) == ["3"]
    answer.put_nowait("at last")
    assert await waiter == ["at last"]


async def test_threads_run_jobs_side_by_side():
    scheduler, meeting = Scheduler(threads=2), threading.Barrier(2)
    results = await asyncio.gather(*(collect_texts(scheduler, once(meeting.wait, 60)) for _ in range(2)))
    assert sorted(results) == [["0"], ["1"]]


async def test_every_job_is_closed_wherever_a_cancellation_finds_it():
    scheduler, rng, opened, closed = Scheduler(threads=2), np.random.default_rng(0), [], []
    loop = asyncio.get_running_loop()

    def job(number, cancel_at):
        opened.append(1)
        try:
            cycle = [Call(time.sleep, 0.0002), Wait(lambda: asyncio.sleep(0)), Text(text="")]
            for position, item in enumerate(cycle * 4):
                if position == cancel_at:
                    loop.call_soon_threadsafe(tasks[number].cancel)
                yield item
        finally:
            closed.append(1)

    tasks = [asyncio.create_task(collect_texts(scheduler, job(n, rng.integers(14)))) for n in range(200)]
    for task in tasks[::10]:  # These are cancelled as soon as they are queued.
        loop.call_soon(task.cancel)
    await asyncio.wait(tasks)
    assert len(closed) == len(opened) > 100
    assert await collect_texts(scheduler, once(len, "ab")) == ["2"]


async def test_a_failed_batch_frees_what_it_held_before_its_members_are_tried():
    held = []

    def greedy(numbers):
        if len(numbers) == 1:
            return [held[0]() is None]
        memory = np.zeros(1)
        held.append(weakref.ref(memory))
        raise MemoryError

    operation = Batched(greedy, 8, stateless=True)
    assert await run_together([(once(operation, n),) for n in range(2)]) == [["True"], ["True"]]


async def test_a_finished_job_ends_while_anothers_call_holds_the_device():
    scheduler, reported, free = Scheduler(), threading.Event(), threading.Event()

    def count(most, report):
        for number in range(most):
            report(Text(text=str(number)))
        reported.set()
        return End()

    def job():
        yield (yield Call(Reporting(count), 5))

    async with aclosing(scheduler.run(job())) as frames:
        await anext(frames)
        await asyncio.to_thread(reported.wait)
        blocker = asyncio.create_task(collect_texts(scheduler, once(free.wait, 60)))
        await asyncio.sleep(0.05)
        assert [frame.type async for frame in frames] == ["text"] * 4 + ["end"]
    free.set()
    assert await blocker == ["True"]


async def test_jobs_beyond_the_cache_slots_take_turns_at_each_wait():
    scheduler, inside, most, order = Scheduler(cache_slots=2), set(), [], []

    def job(name):
        for _ in range(2):
            inside.add(name)
            yield Call(time.sleep, 0.02)
            yield Call(time.sleep, 0.02)
            most.append(len(inside))
            inside.remove(name)
            order.append(name)
            yield YIELD_SLOT
        yield Text(text=name)

    assert await asyncio.gather(*(collect_texts(scheduler, job(name)) for name in "abcde")) == [
        [name] for name in "abcde"
    ]
    assert max(most) == 2
    assert order.index("e") < 6  # The others let it in before they had finished.


async def test_quick_calls_do_not_each_wait_for_a_slow_one(monkeypatch):
    monkeypatch.setattr(scheduling, "OFFLINE_DEADLINE_SECONDS", 0)
    order = []

    def job(name, seconds, calls):
        for _ in range(calls):
            yield Call(lambda _: (order.append(name), time.sleep(seconds)), None)

    await run_together([(job("slow", 0.5, 2),), (job("quick", 0, 5),)])
    assert order == ["slow", *["quick"] * 5, "slow"]


async def record_workload_order(workloads):
    """Each job's listener has run dry, apart from that of the job named `new`."""
    order = []

    def take_the_device(name):
        order.append(name)
        time.sleep(0.3 if len(order) == 1 else 0)

    class Arriving(Scheduler):
        def run(self, job, listener=None):
            current_workload.set(getattr(listener, "workload", None))
            return super().run(job, listener)

    jobs = []
    for name, workload in workloads.items():
        listener = Listener() if name == "new" else make_listener(0)
        listener.workload = workload
        jobs.append((once(take_the_device, name), listener))
    await run_together(jobs, Arriving)
    return order


async def test_a_callers_streams_go_after_anothers_new_one_only_once_it_is_over_its_share():
    workloads = {f"old{n}": Workload("greedy") for n in range(12)} | {"new": Workload("modest")}
    assert (await record_workload_order(workloads))[:3] == ["old0", "new", "old1"]


async def test_long_work_yields_to_short_once_it_has_had_the_device():
    workloads = {
        "long1": Workload(audio_seconds=100),
        "long2": Workload(audio_seconds=100),
        "new": Workload(),
    }
    assert await record_workload_order(workloads) == ["long1", "new", "long2"]


async def test_a_flood_of_short_requests_leaves_a_long_stream_that_is_running_dry_most_of_the_device():
    scheduler, order = Scheduler(), []

    async def run(name, calls, workload, listener):
        current_workload.set(workload)
        job = (Call(lambda _: (order.append(name), time.sleep(0.005)), None) for _ in range(calls))
        await collect_texts(scheduler, job, listener)

    async def flood():
        while not long.done():
            await run("short", 1, Workload(), Listener())

    long = asyncio.create_task(run("long", 40, Workload(audio_seconds=100), make_listener(0)))
    await asyncio.gather(long, *(flood() for _ in range(4)))
    assert 4 < order.count("short") <= 4 + order.count("long")


async def test_a_job_is_resumed_only_when_its_call_has_a_result():
    batches = []

    def count_down(counters):
        batches.append(len(counters))
        return [
            AGAIN if next(counter) else ValueError() if len(batches) == 2 else "done" for counter in counters
        ]

    operation = Batched(count_down, 8, stateless=True)
    first, failed, last = await run_together([(once(operation, iter(range(n, -1, -1))),) for n in (0, 1, 3)])
    assert (first, type(failed), last) == (["done"], ValueError, ["done"])
    assert batches == [3, 2, 1, 1]


async def test_a_job_that_waits_for_memory_goes_on_when_another_frees_it():
    scheduler, free, order = Scheduler(), [], []

    def waiting():
        yield Until(lambda: bool(free))
        yield Call(order.append, "waiter")

    waiter = asyncio.create_task(collect_texts(scheduler, waiting()))
    await collect_texts(scheduler, once(order.append, "other"))
    assert scheduler.needs_slot_of(Workload(suspended=True))
    await collect_texts(scheduler, once(free.append, 1))
    await waiter
    assert order == ["other", "waiter"]
    assert not scheduler.needs_slot_of(Workload(suspended=True))


@pytest.mark.parametrize(("patience", "expected"), [(60, "pppd"), (0, "pdpdpd")])
async def test_a_burst_is_prefilled_before_its_first_step_unless_that_takes_too_long(
    monkeypatch, patience, expected
):
    monkeypatch.setattr(scheduling, "PREFILL_WAIT_SECONDS", patience)
    order = []
    prefill = Batched(lambda calls: [order.append("p")], 1, stateless=True, prefill=True)
    decode = Batched(lambda calls: [order.append("d")] * len(calls), 8, stateless=True)

    def job():
        yield Call(prefill, None)
        yield Call(decode, None)

    await run_together([(job(), Listener()) for _ in range(3)])
    assert "".join(order) == expected
