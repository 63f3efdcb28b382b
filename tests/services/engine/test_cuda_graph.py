"""Capture and replay, on a pretend GPU and on a real one."""

import gc

import pytest
import torch

from omnibus_services.engine.runner.cuda_graph import CudaGraphRunner, batch_buckets, doubling_buckets
from tests.support.hardware import each_gpu, open_gpu
from tests.support.pretend_cuda import pretend_cuda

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
def model(gpu):
    with open_gpu(gpu) as device:
        yield Accumulator(device)


@each_gpu
def test_a_replay_reads_new_inputs_and_runs_no_python(model):
    assert model.python_calls == [8, 8, 4, 4, 1, 1]  # Each bucket has a warm-up and a capture.
    model.python_calls.clear()
    assert model.add([0, 1, 2], 5).tolist() == [5, 5, 5]
    assert model.add([2, 3], 10).tolist() == [15, 10]
    assert model.python_calls == []


@each_gpu
def test_rows_from_a_larger_batch_are_not_replayed_as_padding(model):
    model.add([0, 1, 2, 3], 1)
    model.add([0, 1], 10)
    assert model.sums[:4].tolist() == [11, 11, 1, 1]


@each_gpu
@pytest.mark.parametrize(("rows", "bucket"), [(1, 1), (2, 4), (4, 4), (5, 8), (8, 8)])
def test_a_batch_replays_the_smallest_bucket_that_holds_it(model, rows, bucket):
    before = model.sums[PADDING_SLOT].item()
    assert model.add(list(range(rows)), 2).tolist() == [2] * rows
    assert model.sums[PADDING_SLOT].item() - before == bucket - rows


@each_gpu
def test_a_result_survives_the_next_replay(model):
    first = model.add([0, 1], 1)
    model.add([2, 3], 7)
    assert first.tolist() == [1, 1]


def test_runners_can_share_one_memory_pool():
    with pretend_cuda() as machine:
        pool = Accumulator("cuda").runner.pool
        Accumulator("cuda", pool)
    assert machine.pools == [pool.handle] * 6


@each_gpu
def test_a_model_outlives_another_whose_graphs_are_freed(gpu):
    with open_gpu(gpu) as device:
        weight = torch.eye(512, device=device)
        runners = [CudaGraphRunner(lambda rows: rows @ weight, [weight[:1]], [8]) for _ in range(2)]
        del runners[0]
        torch.cuda.empty_cache()
        assert runners[0](torch.ones(8, 512)).sum().item() == 8 * 512


def test_one_process_can_capture_on_two_gpus():
    with pretend_cuda():
        for gpu in (0, 1):
            torch.cuda.set_device(gpu)
            assert Accumulator("cuda").add([0], 3).tolist() == [3]


@each_gpu
def test_an_earlier_models_graphs_are_not_collected_during_a_capture(gpu):
    def step(values):
        if torch.cuda.is_current_stream_capturing():
            earlier.clear()  # The model refers to itself, so only the collector can free it.
            cycles = [[] for _ in range(200_000)]  # These make the collector run.
            return values + len(cycles)
        return values

    with open_gpu(gpu) as device:
        gc.collect()
        earlier = [Accumulator(device)]
        runner = CudaGraphRunner(step, [torch.zeros(1, device=device)], [1])
        assert runner(torch.ones(1)).tolist() == [200_001]
    assert gc.isenabled()


def test_batch_buckets_have_a_size_between_the_powers_of_two():
    assert batch_buckets(64) == [1, 2, 4, 8, 12, 16, 24, 32, 48, 64]
    assert batch_buckets(20) == [1, 2, 4, 8, 12, 16, 20]
    assert batch_buckets(12) == [1, 2, 4, 8, 12]
    assert batch_buckets(1) == [1]


def test_buckets_double_and_end_at_the_limit():
    assert doubling_buckets(1, 6) == [1, 2, 4, 6]
    assert doubling_buckets(32, 128) == [32, 64, 128]
    assert doubling_buckets(256, 100) == [100]


def test_an_output_that_is_a_view_of_its_input_outlives_the_next_call():
    runner = CudaGraphRunner(lambda rows: rows[:, 0], [torch.zeros(1, 2)], [2])
    first = runner(torch.ones(2, 2))
    runner(torch.zeros(2, 2))
    assert first.tolist() == [1, 1]
