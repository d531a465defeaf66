"""Tuning glibc's allocator, which serves tensors on a CPU."""

import ctypes
import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager

# The numbers of mallopt's parameters, from malloc.h.
_TRIM_THRESHOLD = -1
_MMAP_THRESHOLD = -3
_MMAP_MAX = -4
_KEEP_FREED_MEMORY = {_MMAP_MAX: 0, _TRIM_THRESHOLD: 2**31 - 1}
# glibc cannot be asked for its settings. Left alone, it raises both thresholds as large blocks are freed, up to these.
# After any mallopt it no longer does, so its start values would leave the process slower than it was.
_USUAL_SETTINGS = {_MMAP_MAX: 65536, _MMAP_THRESHOLD: 32 * 2**20, _TRIM_THRESHOLD: 64 * 2**20}
_libc = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None


@contextmanager
def freed_memory_kept() -> Iterator[None]:
    """Make malloc reuse freed memory.

    By default, large blocks go back to the kernel at once, and every new activation pays for its page faults.
    """
    if _libc is None or _tuned_by_user():
        yield
        return
    for parameter, value in _KEEP_FREED_MEMORY.items():
        _libc.mallopt(parameter, value)
    try:
        yield
    finally:
        for parameter, value in _USUAL_SETTINGS.items():
            _libc.mallopt(parameter, value)
        release_freed_memory()


def _tuned_by_user() -> bool:
    tunables = os.environ.get("GLIBC_TUNABLES", "")
    has_variable = any(name.startswith(("MALLOC_MMAP_", "MALLOC_TRIM_")) for name in os.environ)
    return has_variable or "glibc.malloc.mmap" in tunables or "glibc.malloc.trim" in tunables


def release_freed_memory() -> None:
    """Give the kept memory back. Call it before work that could not reuse it, and so would raise the peak."""
    if _libc:
        _libc.malloc_trim(0)
