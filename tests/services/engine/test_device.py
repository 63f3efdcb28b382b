from unittest.mock import patch

import numpy as np
import pytest
import torch

from omnibus import OmnibusError
from omnibus.errors import SetupError
from omnibus_deploy.stack.config import ModelEntry
from omnibus_services.engine.kernels.selection import KERNELS, select_kernels
from omnibus_services.engine.loading import device as loading
from omnibus_services.engine.loading.device import check_finite, choose_placement, guard_device
from omnibus_services.runtime.jobs import Call, run_inline
from omnibus_services.spec import ModelSpec
from tests.support.nvidia_smi import install_nvidia_smi
from tests.support.pretend_cuda import pretend_cuda
from tests.support.triton_kernels import with_all_kernels


@pytest.mark.parametrize(
    ("settings", "says"),
    [
        ({"device": "gpu"}, "cannot run on 'gpu'"),
        ({"device": "cuda:99"}, "cannot run on 'cuda:99'"),
        ({"dtype": "int4"}, "bfloat16, float,"),
    ],
)
def test_a_device_or_dtype_that_does_not_exist_is_a_one_line_error(settings, says):
    with pytest.raises(SetupError, match=says) as caught:
        choose_placement(ModelSpec("model", "source", **settings), torch.float16)
    assert "\n" not in str(caught.value)


@pytest.mark.parametrize(("dtype", "expected"), [(None, torch.float32), ("bfloat16", torch.bfloat16)])
def test_a_cpu_runs_eagerly_and_in_float32_by_default(dtype, expected):
    placement = choose_placement(ModelSpec("m", "s", "cpu", dtype), torch.float16)
    assert placement.dtype == expected
    assert not placement.graphs


def test_only_running_out_of_memory_is_reported_as_that():
    def allocate(size):
        torch.empty(size)
        yield Call(len, "")

    with pytest.raises(OmnibusError, match=r"ran out of memory\. Ask for less"):
        run_inline(guard_device(allocate(2**55), "Ask for less."))
    with pytest.raises(RuntimeError, match="negative"):
        run_inline(guard_device(allocate(-1), "Ask for less."))


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_an_overflow_is_an_error_and_not_silence(value):
    with pytest.raises(OmnibusError, match="overflowed"):
        check_finite(np.array([0.0, value]))


@pytest.fixture
def unusable_gpu(tmp_path, monkeypatch):
    """The driver has a GPU, but CUDA_VISIBLE_DEVICES names one that torch cannot find."""
    install_nvidia_smi(tmp_path, monkeypatch)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "99")


without_gpu = pytest.mark.skipif(torch.cuda.is_available(), reason="torch has found a GPU already")


@without_gpu
def test_a_gpu_that_torch_cannot_use_stops_the_worker_with_the_reason(unusable_gpu):
    says = r"cannot run on 'cuda' \(.+\)\. torch .* is built .* driver is 550.54. CUDA_VISIBLE_DEVICES is 99"
    with pytest.raises(SetupError, match=says):
        choose_placement(ModelSpec("model", "source"), torch.float16)


@without_gpu
def test_a_driver_that_awaits_a_reboot_stops_the_worker(tmp_path, monkeypatch):
    install_nvidia_smi(tmp_path, monkeypatch, "exit 18")
    with pytest.raises(SetupError, match="needs a reboot"):
        choose_placement(ModelSpec("model", "source"), torch.float16)


@without_gpu
@pytest.mark.parametrize(("device", "visible"), [("cpu", "0"), (None, ""), (None, "-1")])
def test_the_operator_can_choose_the_cpu_beside_such_a_gpu(
    unusable_gpu, monkeypatch, caplog, device, visible
):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    with caplog.at_level("INFO"):
        choose_placement(ModelSpec("model", "source", device), torch.float16)
    assert caplog.messages == ["Loading model on cpu in float32, with 8-bit weights where the model allows."]


def test_a_gpu_is_the_default_and_runs_without_cudnns_attention_or_tf32(unusable_gpu, caplog):
    torch.backends.cuda.enable_cudnn_sdp(True)
    torch.backends.cudnn.allow_tf32 = True
    with pretend_cuda(), caplog.at_level("INFO"):
        assert choose_placement(ModelSpec("model", "source"), torch.float16).graphs
    assert not torch.backends.cuda.cudnn_sdp_enabled()
    assert not torch.backends.cudnn.allow_tf32
    assert caplog.messages[0] == "Loading model on cuda:0 (Pretend GPU, 100% of its memory) in float16."


def test_a_gpus_worker_leaves_out_the_kernels_that_fail_their_check(caplog):
    """No kernel can be launched on a pretend GPU."""
    with pretend_cuda(), patch.object(loading, "select_kernels", select_kernels):
        assert not choose_placement(ModelSpec("model", "source", "cuda"), torch.float16).kernels
    assert sum("failed its check" in message for message in caplog.messages) == len(KERNELS)


def test_without_kernels_a_gpu_runs_as_it_does_when_attention_fails_its_check():
    with pretend_cuda(), patch.object(loading, "select_kernels", with_all_kernels):
        usual, plain = (
            choose_placement(
                ModelEntry(source="smollm2", device="cuda", kernels=kernels).resolve("m")[1], torch.half
            )
            for kernels in (True, False)
        )
    assert usual.kernels and usual.graphs
    assert (plain.kernels, plain.graphs) == (frozenset(), False)
