"""Tuning glibc's allocator, which serves tensors on a CPU."""

import ctypes
import platform

_TRIM_THRESHOLD, _MMAP_MAX = -1, -4
_libc = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None


def keep_freed_memory() -> None:
    """Large blocks would go back to the kernel at once, and every new activation would pay for its page faults."""
    if _libc:
        _libc.mallopt(_MMAP_MAX, 0)
        _libc.mallopt(_TRIM_THRESHOLD, 2**31 - 1)


def release_freed_memory() -> None:
    """Before work whose buffers could not reuse what has been kept, and would add to the peak."""
    if _libc:
        _libc.malloc_trim(0)
