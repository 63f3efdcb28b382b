"""Reads how much is free in each pool of memory: the machine's, a container's limit, and each GPU's.

A pool has the same name in every container that draws on it.
"""

import re
import socket
import sys
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

import psutil

from omnibus_services.engine.loading.nvidia import free_gpu_memory

_BOOT_ID = Path("/proc/sys/kernel/random/boot_id")
_CGROUP = Path("/sys/fs/cgroup")
_MACHINE = f"machine {_BOOT_ID.read_text().strip() if _BOOT_ID.exists() else socket.gethostname()}"
_CONTAINER = f"container {socket.gethostname()} of {_MACHINE}"


def ram_needs(size: int) -> dict[str, int]:
    return {_MACHINE: size, _CONTAINER: size}


def free_memory(pools: Collection[str]) -> dict[str, int]:
    """Return the free bytes of the pools. One that has no limit, or cannot be read, is left out."""
    free = {_MACHINE: _free_on_machine()}
    with suppress(OSError, ValueError):  # There is no cgroup, or its limit is "max".
        used = re.findall(r"^(?:anon|shmem) (\d+)", (_CGROUP / "memory.stat").read_text(), re.M)
        free[_CONTAINER] = int((_CGROUP / "memory.max").read_text()) - sum(map(int, used))
    return free | (free_gpu_memory() if {*pools} - {_MACHINE, _CONTAINER} else {})


def _free_on_machine() -> int:
    memory = psutil.virtual_memory()
    if sys.platform != "darwin":
        return int(memory.available + psutil.swap_memory().free)
    # macOS keeps little free, and swaps other programs out as needed. So only the stack itself counts.
    free = int(memory.total)
    for child in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            free -= child.memory_info().rss
    return free
