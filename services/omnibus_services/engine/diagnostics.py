"""Describes the machine and times a model's passes, for `omnibus check` and the GPU benchmark."""

import asyncio
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from importlib.metadata import PackageNotFoundError, version
from itertools import count
from statistics import median
from typing import Any

import torch

from omnibus_services.engine.kernels.selection import KERNELS
from omnibus_services.engine.loading.device import choose_placement, open_device
from omnibus_services.engine.loading.nvidia import driver_version
from omnibus_services.engine.pass_timer import record_passes
from omnibus_services.runtime.service import Frames, Service
from omnibus_services.spec import ModelSpec

_ROUNDS = 3


def describe_machine(spec: ModelSpec) -> Iterator[str]:
    """Yield lines on the libraries, the GPU and its kernels. The first come even if the GPU is unusable."""
    try:
        triton = version("triton")
    except PackageNotFoundError:
        triton = "none"
    yield f"torch {torch.__version__}, CUDA {torch.version.cuda or 'none'}, Triton {triton}"
    yield f"NVIDIA driver: {driver_version() or 'none'}"
    placement = choose_placement(spec, gpu_dtype=torch.bfloat16)
    yield f"Device: {placement.device}, in {str(placement.dtype).removeprefix('torch.')}"
    if placement.device.type != "cuda":
        return
    card = torch.cuda.get_device_properties(placement.device)
    yield f"Card: {card.name}, {card.total_memory / 1e9:.1f} GB, sm_{card.major}{card.minor}"
    for kernel in KERNELS if spec.kernels else ():
        yield f"Kernel {kernel.name}: {'passed' if kernel.name in placement.kernels else 'FAILED'} its check"


def time_passes(
    load: Callable[[ModelSpec], Service],
    spec: ModelSpec,
    request: Callable[[int], dict[str, Any]],
    crowds: Sequence[int] = (1, 64),
) -> Iterator[str]:
    """Yield a table of each pass's median time, with the kernels and as `--no-kernels` runs it.

    `request` makes a different request from each number, so that no prompt is cached. They are sent in crowds
    of each size. A pass is timed at the largest batch that it reached, until the device has finished it.
    """
    runs = [_measure(load, replace(spec, kernels=kernels), request, crowds) for kernels in (True, False)]
    yield "| Pass | Requests | With kernels | Without |\n|---|---|---|---|"
    for name, crowd in runs[0]:
        yield f"| {name} | {crowd} | {' | '.join(run.get((name, crowd), '') for run in runs)} |"


def _measure(
    load: Callable[[ModelSpec], Service],
    spec: ModelSpec,
    request: Callable[[int], dict[str, Any]],
    crowds: Sequence[int],
) -> dict[tuple[str, int], str]:
    numbers = count()

    async def send(crowd: int, rounds: int) -> None:
        for _ in range(rounds):
            jobs = [await stage.accept(request(next(numbers)), None) for _ in range(crowd)]
            await asyncio.gather(*map(_drain, jobs))

    async def measure() -> dict[tuple[str, int], str]:
        cells = {}
        for crowd in crowds:
            await send(crowd, 1)  # This is a warm-up.
            with record_passes(device) as times:
                await send(crowd, _ROUNDS)
            for name, by_rows in times.items():
                rows = max(by_rows)
                cells[name, crowd] = f"{1000 * median(by_rows[rows]):,.2f} ms, batch of {rows}"
        return cells

    device, stage = open_device(spec), load(spec)
    return asyncio.run(measure())


async def _drain(frames: Frames) -> None:
    async for _ in frames:
        pass
