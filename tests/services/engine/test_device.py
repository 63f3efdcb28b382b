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
