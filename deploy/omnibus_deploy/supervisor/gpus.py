"""Which GPU each worker gets, where the operator has not said."""

import fcntl
import logging
import os
import shutil
import subprocess
import sys
from contextlib import suppress
from itertools import count
from pathlib import Path

from omnibus.errors import SetupError

log = logging.getLogger(__name__)


def gpu_memories() -> list[int]:
    """Each GPU's bytes, in torch's numbering, which need not be the driver's."""
    if not shutil.which("nvidia-smi"):
        return []
    command = [sys.executable, "-P", "-m", "omnibus_services.engine.loading.device"]
    return list(map(int, subprocess.run(command, capture_output=True, text=True).stdout.split()))


def share_out(devices: dict[str, str | None], memories: list[int]) -> dict[str, str]:
    """A GPU for each worker with no device: a free one, or else that with the most memory a worker."""
    tenants = [list(devices.values()).count(f"cuda:{gpu}") for gpu in range(len(memories))]
    chosen = {}
    for worker in (worker for worker, device in devices.items() if device is None and memories):
        gpu = max(range(len(memories)), key=lambda n: (not tenants[n], memories[n] / (tenants[n] + 1)))
        tenants[gpu] += 1
        chosen[worker] = f"cuda:{gpu}"
    return chosen


def take_a_gpu(locks: Path) -> None:
    """Leave this process one GPU: a free one, or else one with the fewest workers. Call before torch loads.

    Compose gives every replica of a service the same devices, so they have to settle this themselves.
    """
    command = ["nvidia-smi", "--query-gpu=uuid", "--format=csv,noheader"]
    try:
        gpus = subprocess.run(command, capture_output=True, text=True, check=True).stdout.split()
    except (OSError, subprocess.CalledProcessError):
        gpus = []
    if not gpus:
        raise SetupError("--gpu-locks: nvidia-smi lists no GPU. To run without one, give --device cpu.")
    try:
        locks.mkdir(parents=True, exist_ok=True)
        for gpu, tenant in ((gpu, tenant) for tenant in count() for gpu in gpus):
            with suppress(BlockingIOError):  # the lock goes when this process does
                fcntl.flock(
                    os.open(locks / f"{gpu}.{tenant}", os.O_CREAT | os.O_RDWR), fcntl.LOCK_EX | fcntl.LOCK_NB
                )
                break
    except OSError as error:
        raise SetupError(f"Cannot write to {locks}: {error.strerror}. Choose another --gpu-locks.") from None
    os.environ["CUDA_VISIBLE_DEVICES"] = gpu
    log.info("Running on %s, %s.", gpu, f"beside {tenant} other workers" if tenant else "alone")
