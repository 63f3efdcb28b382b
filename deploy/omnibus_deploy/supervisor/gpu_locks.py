"""Lets workers that have no supervisor divide the GPUs among themselves, through a folder that they share.

Compose gives every replica of a service the same devices. So each worker keeps a file in the folder, locked
for as long as it lives. The file is empty until the worker knows its demand.
"""

import fcntl
import json
import logging
import os
import secrets
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, replace
from pathlib import Path

from omnibus.errors import SetupError
from omnibus_deploy.supervisor.gpus import (
    Demand,
    Place,
    demand_of,
    divide_gpus,
    place_on,
    probe_gpus,
    wants_gpu,
)
from omnibus_services.engine.loading.nvidia import gpus_are_hidden
from omnibus_services.registry import Family
from omnibus_services.spec import ModelSpec

GATHER_SECONDS = 5.0  # Workers that start within this time of each other are placed together.
_POLL_SECONDS = 0.2

log = logging.getLogger(__name__)


def claim_gpu(folder: Path, family: Family, spec: ModelSpec, held: ExitStack | None = None) -> ModelSpec:
    """Return the spec with a GPU and a share for each rank, once every live worker has told its size.

    The claim lasts until `held` is closed, or else until the process ends.
    """
    if gpus_are_hidden() or not wants_gpu(family, spec):
        return spec
    own, gathered_at = folder / f"{secrets.token_hex(8)}.worker", time.monotonic() + GATHER_SECONDS
    with _locked(folder):
        fcntl.flock(descriptor := os.open(own, os.O_CREAT | os.O_RDWR), fcntl.LOCK_EX)
    if held:
        held.callback(os.close, descriptor)
    gpus = probe_gpus()
    if not (demand := demand_of(family, spec, gpus)):
        with _locked(folder):
            own.unlink()
        return replace(spec, device=spec.device or "cuda")  # Loading then says why there is no such GPU.
    with _locked(folder):
        _write(own, demand)
    time.sleep(max(0, gathered_at - time.monotonic()))
    if not (places := _divide(folder)):
        log.info("Waiting for other workers to download their models, to divide the GPUs with them.")
    while not places:
        time.sleep(_POLL_SECONDS)
        places = _divide(folder)
    return place_on(spec, demand, gpus, places[own.name])


def _divide(folder: Path) -> dict[str, list[Place]]:
    """Fix the GPUs of every live worker, or of none if one has yet to tell its demand."""
    with _locked(folder):
        texts = {file.name: file.read_text() for file in sorted(folder.glob("*.worker")) if _is_live(file)}
        if not all(texts.values()):
            return {}
        demands = {name: Demand(**json.loads(text)) for name, text in texts.items()}
        places = divide_gpus(demands)
        for name, demand in demands.items():
            own = {uuid: demand.gpus[uuid] for uuid, _ in places[name]}
            _write(folder / name, Demand(demand.size, own, ranks=len(own)))
        return places


def _write(file: Path, demand: Demand) -> None:
    file.write_text(json.dumps(asdict(demand)))


def _is_live(file: Path) -> bool:
    """Remove the file if its worker has ended."""
    with file.open() as opened:
        try:
            fcntl.flock(opened, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
    file.unlink()
    return False


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with (folder / "lock").open("a") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            yield
    except OSError as error:
        raise SetupError(f"Cannot write to {folder}: {error.strerror}. Choose another --gpu-locks.") from None
