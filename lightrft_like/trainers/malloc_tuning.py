"""Tuning glibc's allocator, which serves tensors on a CPU."""

import ctypes
import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager

_TRIM_THRESHOLD, _MMAP_THRESHOLD, _MMAP_MAX = -1, -3, -4
_KEEPING = {_MMAP_MAX: 0, _TRIM_THRESHOLD: 2**31 - 1}
# glibc cannot be asked for its settings. Left alone, it raises both thresholds as large blocks are freed, up to these.
# After any mallopt it no longer does, so its start values would leave the process slower than it was.
_USUAL = {_MMAP_MAX: 65536, _MMAP_THRESHOLD: 32 * 2**20, _TRIM_THRESHOLD: 64 * 2**20}
_libc = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None


@contextmanager
def freed_memory_kept() -> Iterator[None]:
    """Large blocks would go back to the kernel at once, and every new activation would pay for its page faults."""
    if _libc is None or _tuned_by_user():
        yield
        return
    for parameter, value in _KEEPING.items():
        _libc.mallopt(parameter, value)
    try:
        yield
    finally:
        for parameter, value in _USUAL.items():
            _libc.mallopt(parameter, value)
        release_freed_memory()


def _tuned_by_user() -> bool:
    variables = any(name.startswith(("MALLOC_MMAP_", "MALLOC_TRIM_")) for name in os.environ)
    return variables or any(f"glibc.malloc.{name}" in os.environ.get("GLIBC_TUNABLES", "") for name in ("mmap", "trim"))


def release_freed_memory() -> None:
    """Before work whose buffers could not reuse what has been kept, and would add to the peak."""
    if _libc:
        _libc.malloc_trim(0)
