"""Assigns GPUs to the workers that were given no device."""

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


def probe_gpu_memory() -> list[int]:
    """Return each GPU's memory in bytes, in torch's numbering, which need not be the driver's."""
    if not shutil.which("nvidia-smi"):
        return []
    command = [sys.executable, "-P", "-m", "omnibus_services.engine.loading.device"]
    probe = subprocess.run(command, capture_output=True, text=True)
    # A probe that has run prints a line even if it finds no GPU.
    if probe.returncode == 0 and probe.stdout:
        return list(map(int, probe.stdout.split()))
    # This is only a warning, because a worker can still run on the CPU where CUDA is broken.
    last_line = probe.stderr.strip().rpartition("\n")[2]
    log.warning(
        "Warning: torch could not list the GPUs (%s), so every worker with no device will take the first "
        "GPU, or else the CPU. Set --device, or `device` in the stack file.",
        last_line or f"no output, exit status {probe.returncode}",
    )
    return []


def assign_gpus(devices: dict[str, str | None], memories: list[int]) -> dict[str, str]:
    """Give each worker that has no device a free GPU, or else the GPU with the most memory per worker."""
    num_workers = [list(devices.values()).count(f"cuda:{gpu}") for gpu in range(len(memories))]
    assigned = {}
    for worker in (worker for worker, device in devices.items() if device is None and memories):
        gpu = max(
            range(len(memories)), key=lambda n: (not num_workers[n], memories[n] / (num_workers[n] + 1))
        )
        num_workers[gpu] += 1
        assigned[worker] = f"cuda:{gpu}"
    return assigned


def lock_gpu(locks: Path) -> None:
    """Restrict this process to the GPU that has the fewest workers. Call this before torch loads.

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
        for gpu, num_others in ((gpu, num_others) for num_others in count() for gpu in gpus):
            with suppress(BlockingIOError):  # The lock is released when this process exits.
                fcntl.flock(
                    os.open(locks / f"{gpu}.{num_others}", os.O_CREAT | os.O_RDWR),
                    fcntl.LOCK_EX | fcntl.LOCK_NB,
                )
                break
    except OSError as error:
        raise SetupError(f"Cannot write to {locks}: {error.strerror}. Choose another --gpu-locks.") from None
    os.environ["CUDA_VISIBLE_DEVICES"] = gpu
    log.info("Running on %s, %s.", gpu, f"beside {num_others} other workers" if num_others else "alone")
