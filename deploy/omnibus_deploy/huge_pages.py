"""Moves a loaded model onto Linux's huge pages, which makes a CPU's decode step about a tenth faster.

A step reads every weight once, so on small pages it misses the TLB all the time. The libraries allocate the
weights themselves, and so they are found by where the process's memory is densely used.
"""

import ctypes
import mmap
import re
from collections.abc import Iterator
from pathlib import Path

_SETTING = Path("/sys/kernel/mm/transparent_hugepage/enabled")
_HUGE_PAGE = 2 << 20
_MADV_COLLAPSE = 25  # Linux has it from 6.1 on, and an older one refuses it.
_MIN_RESIDENT = 0.6  # The rest of a huge page is memory that was not in use before.
# This matches each private, writable mapping of no file, and its flags.
_ANONYMOUS = re.compile(r"^(\w+)-(\w+) rw-p 0+ 00:00 .*?^VmFlags:(.*?)$", re.MULTILINE | re.DOTALL)


def collapse() -> None:
    """Do nothing where the system uses huge pages by itself, forbids them or has none."""
    if not (_SETTING.exists() and "[madvise]" in _SETTING.read_text()):
        return
    libc, resident = ctypes.CDLL(None), ctypes.create_string_buffer(_HUGE_PAGE // mmap.PAGESIZE)
    for start in _candidates():
        block = ctypes.c_void_p(start), ctypes.c_size_t(_HUGE_PAGE)
        if libc.mincore(*block, resident) == 0 and resident.raw.count(1) >= _MIN_RESIDENT * len(resident):
            libc.madvise(*block, _MADV_COLLAPSE)


def _candidates() -> Iterator[int]:
    for first, last, flags in _ANONYMOUS.findall(Path("/proc/self/smaps").read_text(errors="replace")):
        if "nh" not in flags.split():  # A KV cache has asked for small pages.
            start, stop = int(first, 16), int(last, 16)
            yield from range(start + -start % _HUGE_PAGE, stop - _HUGE_PAGE + 1, _HUGE_PAGE)
