"""One job's call on several device threads."""

import asyncio
import threading
from functools import partial

import pytest

from omnibus import Text
from omnibus_services.runtime.jobs import Call, Parallel, run_inline
from omnibus_services.runtime.scheduler import Scheduler

PATIENCE = 10


def once(operation, argument=None):
    yield Text(text=str((yield Call(operation, argument))))


async def result_of(scheduler, job):
    (frame,) = [frame async for frame in scheduler.run(job)]
    return frame.text


@Parallel
def meet(_, threads):
    """Each part returns its number, once all of them run at the same time."""
    barrier = threading.Barrier(threads, timeout=PATIENCE)
    return [partial(lambda number: (barrier.wait(), number)[1], number) for number in range(threads)]


async def test_a_lone_job_gets_every_thread_for_each_call():
    def job():
        for _ in range(50):
            yield Text(text=str((yield Call(meet, None))))

    assert [frame.text async for frame in Scheduler(3).run(job())] == ["[0, 1, 2]"] * 50


async def test_a_thread_that_another_job_has_is_not_offered():
    scheduler, busy, free = Scheduler(3), threading.Event(), threading.Event()
    other = asyncio.create_task(result_of(scheduler, once(lambda _: (busy.set(), free.wait(PATIENCE)))))
    await asyncio.to_thread(busy.wait)
    assert await result_of(scheduler, once(meet)) == "[0, 1]"
    free.set()
    await other


async def test_a_thread_that_a_waiting_job_wants_is_not_offered():
    """The second job arrives while the first has both threads, and must run before it has them again."""
    scheduler, started, arrived, order = Scheduler(2), threading.Event(), threading.Event(), []

    def split(_, threads):
        order.append(threads)
        return [lambda: (started.set(), arrived.wait(PATIENCE))] * threads

    def greedy():
        for _ in range(2):
            yield Call(Parallel(split), None)
        yield Text(text="")

    first = asyncio.create_task(result_of(scheduler, greedy()))
    await asyncio.to_thread(started.wait)
    ended = threading.Event()
    second = asyncio.create_task(result_of(scheduler, once(lambda _: ended.wait(PATIENCE))))
    await asyncio.sleep(0.05)
    arrived.set()
    await first
    ended.set()
    assert await second == "True"
    assert order == [2, 1]


@pytest.mark.parametrize(
    "split",
    [
        lambda _, threads: 1 / 0,
        lambda _, threads: [lambda: 1 / 0, lambda: 1][:threads],
        lambda _, threads: [lambda: 1, lambda: 1 / 0][-threads:],
    ],
)
async def test_a_failure_reaches_the_job_and_costs_no_thread(split):
    scheduler = Scheduler(2)
    with pytest.raises(ZeroDivisionError):
        await result_of(scheduler, once(Parallel(split)))
    assert await result_of(scheduler, once(meet)) == "[0, 1]"


async def test_a_cancelled_job_is_closed_only_after_all_its_parts():
    started, free, order = threading.Event(), threading.Event(), []

    def slow():
        started.set()
        free.wait(PATIENCE)
        order.append("part")

    def job():
        try:
            yield Call(Parallel(lambda _, threads: [lambda: None, slow][-threads:]), None)
        finally:
            order.append("closed")

    task = asyncio.create_task(result_of(Scheduler(2), job()))
    await asyncio.to_thread(started.wait)
    task.cancel()
    await asyncio.sleep(0.05)
    free.set()
    await asyncio.wait([task])
    assert order == ["part", "closed"]


def test_inline_it_gets_one_thread():
    assert [frame.text for frame in run_inline(once(meet))] == ["[0]"]
