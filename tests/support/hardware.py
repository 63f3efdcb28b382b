"""Marks for tests that need a GPU or a checkpoint that not every machine has."""

from contextlib import contextmanager, nullcontext
from functools import reduce

import pytest
import torch
from huggingface_hub import try_to_load_from_cache

from tests.support.pretend_cuda import pretend_cuda

_skip_without_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
each_device = pytest.mark.parametrize(
    "device", ["cpu", pytest.param("cuda", marks=[pytest.mark.gpu, _skip_without_gpu])]
)
each_gpu = pytest.mark.parametrize(
    "gpu", ["pretend", pytest.param("real", marks=[pytest.mark.gpu, _skip_without_gpu])]
)


@contextmanager
def open_gpu(gpu):
    """Yield a device's name, for a test that has `each_gpu`."""
    with pretend_cuda() if gpu == "pretend" else nullcontext():
        yield "cuda"


def needs_gpu(test):
    return pytest.mark.gpu(_skip_without_gpu(test))


def cached(repository, file):
    """Return the marks for a checkpoint that is gated, or too large for a test to download."""
    present = isinstance(try_to_load_from_cache(repository, file), str)
    skip = pytest.mark.skipif(not present, reason=f"needs {repository} in the cache: serve it once")
    return [pytest.mark.real_weights, pytest.mark.timeout(3600), skip]


def needs_cached(repository, file):
    return lambda test: reduce(lambda marked, mark: mark(marked), cached(repository, file), test)
