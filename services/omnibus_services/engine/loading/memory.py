"""Works out how much of its device's memory a worker may give to its KV cache."""

import os

import torch

from omnibus_services.engine.loading.device import Placement


def cache_budget(placement: Placement) -> float:
    """Return the budget in bytes. Call this once the weights are loaded."""
    if placement.device.type != "cuda":
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 4
    free, total = torch.cuda.mem_get_info(placement.device)
    allowed = (
        total * torch.cuda.get_per_process_memory_fraction(placement.device) - torch.cuda.memory_reserved()
    )
    return 0.6 * float(min(free, allowed))  # The rest is for activations, and for other workers on the GPU.
