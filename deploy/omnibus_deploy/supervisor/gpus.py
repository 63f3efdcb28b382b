"""Divides the GPUs, and the memory of each, among workers by the size of their models."""

import json
import logging
import re
import subprocess
import sys
from dataclasses import dataclass, replace

from omnibus_services.engine.loading.nvidia import driver_version
from omnibus_services.registry import Family
from omnibus_services.spec import ModelSpec

_OVERHEAD_BYTES = 1.5e9  # However small its model is, a worker needs a CUDA context and some working memory.

Gpus = dict[str, int]  # This maps each GPU's UUID to its memory in bytes.

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Demand:
    size: float  # This is the bytes of a worker's weights, and of its KV cache if that has a set size.
    gpus: Gpus  # The worker may run on any of these.


def place_workers(workers: dict[str, tuple[Family, ModelSpec]]) -> dict[str, ModelSpec]:
    """Return every worker's spec, with a device and a share of its memory for those that run on a GPU."""
    specs = {label: spec for label, (_, spec) in workers.items()}
    wanting = {label: worker for label, worker in workers.items() if wants_gpu(*worker)}
    gpus = probe_gpus() if wanting else {}
    demands = {label: demand for label, worker in wanting.items() if (demand := demand_of(*worker, gpus))}
    for label, (uuid, share) in divide_gpus(demands).items():
        specs[label] = place_on(specs[label], gpus, uuid, share)
    return specs


def wants_gpu(family: Family, spec: ModelSpec) -> bool:
    is_gpu = re.fullmatch(r"cuda(:\d+)?", spec.device or "cuda")
    return family.torch and spec.stage != "pipeline" and bool(is_gpu)


def probe_gpus() -> Gpus:
    """List the GPUs as torch does: within CUDA_VISIBLE_DEVICES, and not always in the driver's order."""
    if not driver_version():
        return {}
    command = [sys.executable, "-P", "-m", "omnibus_services.engine.loading.device"]
    probe = subprocess.run(command, capture_output=True, text=True)
    if probe.returncode == 0 and probe.stdout:
        return dict(json.loads(probe.stdout.splitlines()[-1]))
    # This is only a warning, because a worker that cannot use its GPU stops with the reason.
    last_line = probe.stderr.strip().rpartition("\n")[2]
    log.warning(
        "Warning: torch could not list the GPUs (%s), so every worker with no device will try the first.",
        last_line or f"no output, exit status {probe.returncode}",
    )
    return {}


def demand_of(family: Family, spec: ModelSpec, gpus: Gpus) -> Demand | None:
    """Return None if the worker's GPU is not among `gpus`, which it then reports as it loads."""
    if spec.device:
        index = int(spec.device.partition(":")[2] or 0)
        gpus = dict(list(gpus.items())[index : index + 1])
    if not gpus:
        return None
    return Demand(family.weight_bytes(spec) + 1e6 * float(spec.options.get("cache_megabytes") or 0), gpus)


def divide_gpus(demands: dict[str, Demand]) -> dict[str, tuple[str, float]]:
    """Return each worker's GPU, and its share of that GPU's memory.

    The largest model chooses first: the largest GPU that is free and holds it, or else the least full. A
    worker's share is what it needs, and a part of what is left over in proportion to its size.
    """
    sizes: dict[str, list[float]] = {uuid: [] for demand in demands.values() for uuid in demand.gpus}

    def needed(uuid: str) -> float:
        return sum(sizes[uuid]) + _OVERHEAD_BYTES * len(sizes[uuid])

    def merit(uuid: str, demand: Demand) -> tuple[bool, float]:
        ratio = demand.gpus[uuid] / (needed(uuid) + demand.size + _OVERHEAD_BYTES)
        return not sizes[uuid] and ratio >= 1, ratio

    chosen = {}
    # Workers that have no choice go first.
    for worker, demand in sorted(demands.items(), key=lambda item: (len(item[1].gpus) > 1, -item[1].size)):
        chosen[worker] = uuid = max(demand.gpus, key=lambda uuid: merit(uuid, demand))
        sizes[uuid].append(demand.size)

    def share(uuid: str, demand: Demand) -> float:
        spare = max(0, demand.gpus[uuid] - needed(uuid))
        own = demand.size + _OVERHEAD_BYTES + spare * demand.size / sum(sizes[uuid])
        return round(own / (needed(uuid) + spare), 4)

    return {worker: (uuid, share(uuid, demands[worker])) for worker, uuid in chosen.items()}


def place_on(spec: ModelSpec, gpus: Gpus, uuid: str, share: float) -> ModelSpec:
    return replace(spec, device=f"cuda:{list(gpus).index(uuid)}", gpu_share=share)
