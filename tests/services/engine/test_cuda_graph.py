"""Capture and replay, with emulated graphs on a CPU and with real ones on a GPU."""

from contextlib import nullcontext

import pytest
import torch

from omnibus_services.engine.runner.cuda_graph import CudaGraphRunner, doubling_buckets
from tests.support.cuda_graphs import emulate_cuda_graphs
from tests.support.hardware import each_device

PADDING_SLOT = 8


class Accumulator:
    """Adds each row's value to its slot, as a decode step writes to the KV cache, and returns the sums."""

    def __init__(self, device, pool=None):
        self.sums = torch.zeros(PADDING_SLOT + 1, device=device)
        self.python_calls = []
        padding = [torch.tensor([PADDING_SLOT], device=device), torch.ones(1, device=device)]
        self.runner = CudaGraphRunner(self._step, padding, [4, 1, 8], pool)

    def _step(self, slots, values):
        self.python_calls.append(len(slots))
        return self.sums.index_add_(0, slots, values)[slots]

    def add(self, slots, value):
        return self.runner(torch.tensor(slots), torch.full((len(slots),), float(value)))


@pytest.fixture
def model(device, monkeypatch):
    with emulate_cuda_graphs(monkeypatch) if device == "cpu" else nullcontext():
        return Accumulator(device)


@each_device
def test_a_replay_reads_new_inputs_and_runs_no_python(model):
    assert model.python_calls == [8, 8, 4, 4, 1, 1]  # Each bucket has a warm-up and a capture.
    model.python_calls.clear()
    assert model.add([0, 1, 2], 5).tolist() == [5, 5, 5]
    assert model.add([2, 3], 10).tolist() == [15, 10]
    assert model.python_calls == []


@each_device
def test_rows_from_a_larger_batch_are_not_replayed_as_padding(model):
    model.add([0, 1, 2, 3], 1)
    model.add([0, 1], 10)
    assert model.sums[:4].tolist() == [11, 11, 1, 1]


@each_device
@pytest.mark.parametrize(("rows", "bucket"), [(1, 1), (2, 4), (4, 4), (5, 8), (8, 8)])
def test_a_batch_replays_the_smallest_bucket_that_holds_it(model, rows, bucket):
    before = model.sums[PADDING_SLOT].item()
    assert model.add(list(range(rows)), 2).tolist() == [2] * rows
    assert model.sums[PADDING_SLOT].item() - before == bucket - rows


@each_device
def test_a_result_survives_the_next_replay(model):
    first = model.add([0, 1], 1)
    model.add([2, 3], 7)
    assert first.tolist() == [1, 1]


def test_runners_can_share_one_memory_pool(monkeypatch):
    with emulate_cuda_graphs(monkeypatch) as graphs:
        pool = Accumulator("cpu").runner.pool
        Accumulator("cpu", pool)
    assert pool is not None
    assert [graph.pool for graph in graphs] == [pool] * 6


def test_the_emulation_refuses_a_step_that_reads_from_the_device(monkeypatch):
    with emulate_cuda_graphs(monkeypatch), pytest.raises(RuntimeError, match="cannot be captured"):
        CudaGraphRunner(lambda values: values * values.sum().item(), [torch.ones(1)], [1])


def test_buckets_double_and_end_at_the_limit():
    assert doubling_buckets(1, 6) == [1, 2, 4, 6]
    assert doubling_buckets(32, 128) == [32, 64, 128]
    assert doubling_buckets(256, 100) == [100]
