"""Divides the GPUs, and the memory of each, among workers by the size of their models."""

import json
import logging
import re
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import cycle

from omnibus.errors import SetupError
from omnibus_services.engine.loading.nvidia import driver_version
from omnibus_services.registry import Family
from omnibus_services.spec import ModelSpec, Rank

_OVERHEAD_BYTES = 1.5e9  # However small its model is, a worker needs a CUDA context and some working memory.
_CACHE_PART = 0.25  # Models that take turns on a GPU get this much of their size again, for the KV cache.

Gpus = dict[str, int]  # This maps each GPU's UUID to its memory in bytes.
Place = tuple[str, float]  # This is a GPU's UUID, and a share of its memory.

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Demand:
    size: float  # This is the bytes of a worker's weights, and of its KV cache if that has a set size.
    gpus: Gpus  # The worker may run on any of these.
    ranks: int = 1  # It needs this many different GPUs.
    may_split: bool = False

    @property
    def rank_size(self) -> float:
        return self.size / self.ranks

    @property
    def has_choice(self) -> bool:
        return len(self.gpus) > self.ranks


def place_workers(workers: dict[str, tuple[Family, ModelSpec]]) -> dict[str, ModelSpec]:
    """Return every worker's spec, with a device and a share of its memory for those that run on a GPU."""
    specs = {label: spec for label, (_, spec) in workers.items()}
    wanting = {label: worker for label, worker in workers.items() if wants_gpu(*worker)}
    gpus = probe_gpus() if wanting else {}
    demands = {label: demand for label, worker in wanting.items() if (demand := demand_of(*worker, gpus))}
    for label, places in divide_gpus(demands).items():
        specs[label] = place_on(specs[label], demands[label], gpus, places)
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
    """Return None if the worker's GPUs are not among `gpus`, which it then reports as it loads."""
    ranks = len(spec.ranks)
    # Under compose, the model's other stages may not have started yet.
    may_split = spec.may_split and len(gpus) > len({*family.stages} - {"pipeline"})
    if spec.device and (spec.device != "cuda" or not (spec.followers or may_split)):
        indexes = [int(str(rank.device).partition(":")[2] or 0) for rank in spec.ranks]
        gpus = dict(item for index in indexes for item in list(gpus.items())[index : index + 1])
    if len(gpus) < ranks:
        return None
    cache = 1e6 * float(spec.options.get("cache_megabytes") or 0)
    return Demand(family.weight_bytes(spec) + ranks * cache, gpus, ranks, may_split)


def divide_gpus(demands: dict[str, Demand]) -> dict[str, list[Place]]:
    """Return the GPU of each worker's ranks, and their shares of those GPUs' memory.

    A worker that may be split gets a second GPU if every rank of every worker then has one that holds it.
    """
    for worker in [worker for worker, demand in demands.items() if demand.may_split]:
        split = demands | {worker: replace(demands[worker], ranks=2)}
        ranks = [(split[each], uuid) for each, places in _place_ranks(split).items() for uuid, _ in places]
        holds = all(demand.gpus[uuid] >= demand.rank_size + _OVERHEAD_BYTES for demand, uuid in ranks)
        if holds and len({uuid for _, uuid in ranks}) == len(ranks):
            demands = split
    return _place_ranks(demands)


def _place_ranks(demands: dict[str, Demand]) -> dict[str, list[Place]]:
    """The largest model chooses first: the largest GPU that is free and holds it, or else the least full.

    A rank's share is what it needs, and a part of what is left over in proportion to its size. Where
    the ranks do not fit together, the shares add up to more than the GPU, and the workers take turns.
    """
    sizes: dict[str, list[float]] = {uuid: [] for demand in demands.values() for uuid in demand.gpus}

    def needed(uuid: str) -> float:
        return sum(sizes[uuid]) + _OVERHEAD_BYTES * len(sizes[uuid])

    def merit(uuid: str, demand: Demand) -> tuple[bool, float]:
        ratio = demand.gpus[uuid] / (needed(uuid) + demand.rank_size + _OVERHEAD_BYTES)
        return not sizes[uuid] and ratio >= 1, ratio

    chosen = {}
    # Workers that have no choice go first, and keep the order of their GPUs.
    for worker, demand in sorted(demands.items(), key=lambda item: (item[1].has_choice, -item[1].size)):
        best = sorted(demand.gpus, key=lambda uuid: merit(uuid, demand), reverse=True)
        chosen[worker] = best[: demand.ranks] if demand.has_choice else list(demand.gpus)
        for uuid in chosen[worker]:
            sizes[uuid].append(demand.rank_size)

    def share(uuid: str, demand: Demand) -> float:
        if (spare := demand.gpus[uuid] - needed(uuid)) < 0:
            own = demand.rank_size * (1 + _CACHE_PART) + _OVERHEAD_BYTES
            return min(1, round(own / demand.gpus[uuid], 4))
        own = demand.rank_size + _OVERHEAD_BYTES + spare * demand.rank_size / sum(sizes[uuid])
        return round(own / demand.gpus[uuid], 4)

    return {worker: [(uuid, share(uuid, demands[worker])) for uuid in chosen[worker]] for worker in chosen}


def place_on(spec: ModelSpec, demand: Demand, gpus: Gpus, places: list[Place]) -> ModelSpec:
    least = int(demand.size / len(places) + _OVERHEAD_BYTES)
    spec = replace(spec, gpu_bytes={uuid: least for uuid, _ in places})
    return spec.placed_on([Rank(f"cuda:{list(gpus).index(uuid)}", share) for uuid, share in places])


def with_shares(spec: ModelSpec, shares: Sequence[float]) -> ModelSpec:
    if len(shares) not in (1, count := len(spec.ranks)):
        raise SetupError(f"Give --gpu-share once, or once for each rank, of which {spec.name} has {count}.")
    return spec.placed_on([Rank(rank.device, share) for rank, share in zip(spec.ranks, cycle(shares))])
