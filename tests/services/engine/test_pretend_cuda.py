"""Each of CUDA's rules has a planted fault, which the pretend GPUs must refuse."""

import gc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from omnibus_services.engine.runner.cuda_graph import CudaGraphRunner
from omnibus_services.engine.runner.transfer import Download, pinned, upload
from tests.support.pretend_cuda import CudaRuleError, pretend_cuda


@pytest.fixture
def values():
    with pretend_cuda():
        yield torch.tensor([1.0, 2.0], device="cuda")


def test_a_tensor_has_real_values_and_knows_its_device(values):
    doubled = torch.nn.Linear(2, 2).to("cuda")(values) * 0 + values * torch.tensor(2)
    assert (doubled.device, doubled.is_cuda, doubled.tolist()) == (torch.device("cuda:0"), True, [2, 4])
    assert values[[1]].is_cuda
    assert doubled.detach().cpu().numpy().tolist() == [2, 4]
    assert not torch.zeros_like(values, device="cpu").is_cuda


@pytest.mark.parametrize(
    ("fault", "says"),
    [
        (lambda x: x + torch.ones(2), "mixes"),
        (lambda x: torch.stack([x[0], torch.tensor(1.0)]), "mixes"),
        (lambda x: torch.ones(3)[x.long()], "mixes"),
        (lambda x: x.index_put_([x.long() - 1], torch.ones(2)), "mixes"),
        (lambda x: x * torch.ones(2, device="cuda:1"), "two GPUs"),
        (lambda x: x.numpy(), "NumPy"),
        (np.asarray, "NumPy"),
        (lambda x: x.pin_memory(), "pinned"),
        (lambda x: torch.randn(2, device=x.device, generator=torch.Generator()), "generator on another"),
        (lambda x: x.to("cpu", non_blocking=True).numpy(), "before the event"),
        (lambda x: x.to("cpu", non_blocking=True)[0] + 1, "before the event"),
        (lambda x: torch.empty(2, pin_memory=True).copy_(x, non_blocking=True).tolist(), "before the event"),
        (lambda x: torch.fbgemm_pack_gemm_matrix_fp16(x[None]), "only on a CPU"),
    ],
)
def test_a_fault_outside_a_capture(values, fault, says):
    with torch.inference_mode(), pytest.raises(CudaRuleError, match=says):
        fault(values)


@pytest.mark.parametrize(
    ("fault", "says"),
    [
        (lambda x: x * x.sum().item(), "reads a value"),
        (lambda x: x if x.any() else -x, "reads a value"),
        (lambda x: x.nonzero(), "reads a value"),
        (lambda x: x.repeat_interleave(x.long()), "reads a value"),
        (lambda x: x * len(x.tolist()), "Waiting"),
        (lambda x: x.cpu(), "A copy between"),
        (lambda x: x + torch.tensor([1.0], device=x.device), "A copy between"),
        (lambda x: x + x.new_tensor(1), "A copy between"),
        (lambda x: x.clone().copy_(torch.ones(1)), "A copy between"),
        (lambda x: x[[0]], "with a list"),
        (lambda x: x[x > 0], "with a mask"),
        (lambda x: x.clone().__setitem__(x.long() * 0, 5.0), "assigning a number"),
        (lambda x: x + torch.rand_like(x), "random draw"),
        (lambda x: x + torch.rand(()), "random draw"),
    ],
)
def test_a_fault_in_a_capture(values, fault, says):
    fault(values)  # Each of them is allowed outside a capture.
    with pytest.raises(CudaRuleError, match=says):
        CudaGraphRunner(fault, [values[:1]], [1])


def test_a_capture_changes_no_memory_and_a_replay_keeps_the_numbers_that_it_saw(values):
    number, graph = torch.tensor(10.0), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        values += number
        values[values > 11] = 0
    assert values.tolist() == [1, 2]
    number += 5
    graph.replay()
    assert values.tolist() == [11, 0]


def test_an_event_covers_only_the_copies_before_it(values):
    first, second = Download(values), values.to("cpu", non_blocking=True)
    assert first.result().tolist() == [1, 2]
    with pytest.raises(CudaRuleError, match="before the event"):
        second.tolist()


def test_pinned_memory_may_be_reused_only_once_its_copy_has_run(values):
    array = np.ones(2, np.float32)
    uploaded = upload(array, values.device)
    array[:] = 2  # The upload has a pinned copy of its own.
    assert uploaded.tolist() == [1, 1]
    values.copy_(buffer := pinned(array, values.device), non_blocking=True)
    buffer.numpy()[:] = 3
    with pytest.raises(CudaRuleError, match="overwritten"):
        torch.cuda.synchronize()


def test_a_new_thread_is_on_the_first_gpu(values):
    torch.cuda.set_device(1)
    second = torch.zeros(1, device="cuda")
    with ThreadPoolExecutor(1) as thread, pytest.raises(CudaRuleError, match="has cuda:0 current"):
        thread.submit(second.sin).result()


def test_torchs_own_capture_stream_stays_on_the_first_gpu_that_captured(values):
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        values.sin()
    torch.cuda.set_device(1)
    second = torch.zeros(1, device="cuda")
    with pytest.raises(CudaRuleError, match="is on cuda:1"), torch.cuda.graph(torch.cuda.CUDAGraph()):
        second.sin()


def test_a_graph_that_is_freed_during_a_capture_voids_it(values):
    earlier = [torch.cuda.CUDAGraph()]
    gc.collect()
    with pytest.raises(CudaRuleError, match="freed"), torch.cuda.graph(torch.cuda.CUDAGraph()):
        earlier.clear()


def test_freeing_a_graph_spoils_the_others_of_its_stream(values):
    graphs = [torch.cuda.CUDAGraph(), torch.cuda.CUDAGraph()]
    for number in range(2):
        with torch.cuda.graph(graphs[number]):
            values.sin()
    del graphs[0]
    with pytest.raises(CudaRuleError, match="workspace"):
        graphs[0].replay()
