"""Works out how much of its device's memory a worker may give to its KV cache."""

import os

import torch

from omnibus_services.engine.loading.device import Placement

_CONTEXT_BYTES = 0.6e9  # A process's CUDA context and libraries take this, outside torch's allocator.
# This holds a prefill's activations, the graphs, and the sampler's pools for 256 slots of 150,000 tokens.
_WORKING_BYTES = 1.75e9


def cache_budget(placement: Placement) -> float:
    """Return the budget in bytes. Call this once the weights are loaded."""
    device = placement.device
    if device.type != "cuda":
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 4 / placement.group.size
    torch.cuda.empty_cache()  # Loading leaves blocks behind that hold no weights.
    free, total = torch.cuda.mem_get_info(device)
    ceiling = total * torch.cuda.get_per_process_memory_fraction(device)
    allowed = min(ceiling, total * placement.gpu_share - _CONTEXT_BYTES)
    # Workers that keep to their shares leave this one's free, so only other programs make `free` the limit.
    room = max(0.0, min(free, allowed - torch.cuda.memory_reserved(device)))
    # More room means larger batches, whose activations and graphs need more. Little room is split evenly.
    return float(room - min(max(_WORKING_BYTES, room / 4), room / 2))
