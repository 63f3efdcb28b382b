import asyncio
import random

import pytest

from omnibus import OmnibusError
from omnibus_services.runtime import admission as admitting
from omnibus_services.runtime.admission import Admission, AdmissionSlot
from omnibus_services.runtime.workload import Workload


def arrive(admission, name, caller):
    admission.enter(slot := AdmissionSlot(name, Workload(caller)), was_queued=False)
    admission.enqueue(slot)
    return slot


async def test_a_callers_backlog_is_served_though_new_callers_never_stop_coming():
    admission = Admission(max_jobs=1, max_queue=64)
    slots = [arrive(admission, f"backlog{n}", "one") for n in range(4)]
    slots += [arrive(admission, f"first{n}", f"first{n}") for n in range(3)]
    for n in range(20):
        (running,) = [slot for slot in slots if slot.admitted.is_set()]
        slots.remove(running)
        admission.leave(running)
        slots.append(arrive(admission, f"new{n}", f"new{n}"))
    assert not [slot.control for slot in slots if slot.workload.caller == "one"]


@pytest.mark.parametrize("seed", range(5))
async def test_any_mix_of_jobs_ends_within_the_limit_and_leaves_nothing_behind(monkeypatch, seed):
    for name in ("_PAUSE_SECONDS", "_FIRST_PREEMPTION_SECONDS", "_PREEMPTION_SECONDS", "_QUANTUM_SECONDS"):
        monkeypatch.setattr(admitting, name, 0.001)
    admission, rng, running = Admission(max_jobs=3, max_queue=20), random.Random(seed), []

    async def job(name):
        await asyncio.sleep(rng.uniform(0, 0.1))
        slot = AdmissionSlot(name, Workload(rng.choice("aaabc"), rng.choice([1, 40, 400])))
        task = asyncio.current_task()
        slot.evict = lambda _: task.cancel()
        try:
            admission.enter(slot, was_queued=False)
            for _ in range(rng.randrange(1, 6)):
                await admission.wait(slot)
                running.append(admission.load.running)
                await asyncio.sleep(0.002)
                with admission.idle(slot):
                    await asyncio.sleep(rng.choice([0, 0.004]))
        finally:
            admission.leave(slot)

    async with asyncio.timeout(30):
        outcomes = await asyncio.gather(*map(job, map(str, range(80))), return_exceptions=True)
    assert {type(outcome) for outcome in outcomes} <= {type(None), OmnibusError, asyncio.CancelledError}
    assert max(running) == 3
    assert (admission.load.running, admission.load.queued, admission.load.paused) == (0, 0, 0)
    assert not admission.is_full
