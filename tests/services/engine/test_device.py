import subprocess
import sys

import numpy as np
import pytest
import torch

from omnibus import OmnibusError
from omnibus.errors import SetupError
from omnibus_services.engine.loading.device import check_finite, choose_placement, guard_device
from omnibus_services.runtime.jobs import Call, run_inline
from omnibus_services.spec import ModelSpec


@pytest.mark.parametrize(
    ("settings", "says"),
    [
        ({"device": "gpu"}, "cannot run on 'gpu'"),
        ({"device": "cuda:99"}, "cannot run on 'cuda:99'"),
        ({"dtype": "int4"}, "bfloat16, float,"),
    ],
)
def test_a_device_or_dtype_that_is_not_there_is_one_line(settings, says):
    with pytest.raises(SetupError, match=says) as caught:
        choose_placement(ModelSpec("model", "source", **settings), torch.float16)
    assert "\n" not in str(caught.value)


def test_a_cpu_runs_float32_eagerly_unless_told_otherwise():
    placements = [
        choose_placement(ModelSpec("m", "s", "cpu", dtype), torch.float16) for dtype in (None, "bfloat16")
    ]
    assert [(p.dtype, p.graphs) for p in placements] == [(torch.float32, False), (torch.bfloat16, False)]


def test_want_of_memory_is_told_from_other_failures():
    def allocating(size):
        torch.empty(size)
        yield Call(len, "")

    with pytest.raises(OmnibusError, match=r"ran out of memory\. Ask for less"):
        run_inline(guard_device(allocating(2**55), "Ask for less."))
    with pytest.raises(RuntimeError, match="negative"):
        run_inline(guard_device(allocating(-1), "Ask for less."))


def test_a_lost_device_ends_the_process():
    program = """
import torch
from omnibus_services.engine.loading.device import guard_device
def job():
    raise torch.AcceleratorError("CUDA error: unspecified launch failure")
    yield
try:
    next(guard_device(job(), ""))
except Exception:
    pass
"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert result.returncode == 1
    assert "The device is lost" in result.stderr


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_an_overflow_is_an_error_and_not_silence(value):
    with pytest.raises(OmnibusError, match="overflowed"):
        check_finite(np.array([0.0, value]))
