"""What a test may need that not every machine has."""

import pytest
import torch
from huggingface_hub import try_to_load_from_cache

_skip_without_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
each_device = pytest.mark.parametrize(
    "device", ["cpu", pytest.param("cuda", marks=[pytest.mark.gpu, _skip_without_gpu])]
)


def needs_gpu(test):
    return pytest.mark.gpu(_skip_without_gpu(test))


def needs_cached(repository, file):
    """For a checkpoint that is gated, or too large for a test to download."""
    cached = isinstance(try_to_load_from_cache(repository, file), str)
    skip = pytest.mark.skipif(not cached, reason=f"needs {repository} in the cache: serve it once")
    return lambda test: pytest.mark.real_weights(pytest.mark.timeout(3600)(skip(test)))
