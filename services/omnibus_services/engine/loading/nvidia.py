"""Asks NVIDIA's driver about the machine, which tells a missing GPU from one that torch cannot use."""

import os
import re
import subprocess

_VERSION_MISMATCH = 18  # nvidia-smi exits with this between an upgrade of the driver and the next reboot.


def gpus_are_hidden() -> bool:
    return os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")


def driver_version() -> str | None:
    """Return the driver's version, or None if it has no GPU or the operator has hidden them all."""
    if gpus_are_hidden():
        return None
    command = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]
    try:
        result = subprocess.run(command, capture_output=True, text=True, timeout=60)
    except OSError:
        return None
    except subprocess.TimeoutExpired:
        return "not answering"
    if result.returncode == _VERSION_MISMATCH:
        return "upgraded, and needs a reboot"
    return next(iter(result.stdout.split()), None) if result.returncode == 0 else None


def free_gpu_memory() -> dict[str, int]:
    """Return each GPU's free bytes by its UUID as torch writes it, or nothing if the driver does not say."""
    command = ["nvidia-smi", "--query-gpu=uuid,memory.free", "--format=csv,noheader,nounits"]
    try:
        output = subprocess.run(command, capture_output=True, text=True, timeout=60).stdout
    except (OSError, subprocess.TimeoutExpired):
        return {}
    return {uuid: int(mebibytes) * 2**20 for uuid, mebibytes in re.findall(r"GPU-(\S+), (\d+)", output)}
