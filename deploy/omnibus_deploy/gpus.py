"""Which GPU each worker gets, where the operator has not said."""

import shutil
import subprocess
import sys


def gpu_memories() -> list[int]:
    """Each GPU's bytes, in torch's numbering, which need not be the driver's."""
    if not shutil.which("nvidia-smi"):
        return []
    command = [sys.executable, "-P", "-m", "omnibus_services.engine.devices"]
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
