"""fp32 kernels for x86 Linux, which Numba compiles at their first use and keeps on disk.

This file says where they can run, and does not import Numba.
"""

import ctypes
import importlib.util
import os
import sys
from types import ModuleType
from typing import TYPE_CHECKING

import torch
from torch import Tensor

if TYPE_CHECKING:
    from lightrft_like.kernels.cpu import attention, products, rowwise, softmax  # noqa: F401

MAX_HEAD_DIM = 256
LANES = 16  # floats in a SIMD vector: one cache line, and one or two registers
ENABLED = bool(
    os.environ.get("LIGHTRFT_CPU_KERNELS") != "0"
    and sys.platform == "linux"
    and torch.backends.cpu.get_cpu_capability().startswith("AVX")
    and hasattr(ctypes.CDLL(None), "GOMP_parallel")  # the kernels run on torch's OpenMP threads
    and importlib.util.find_spec("numba")
)
_PLAIN_TYPES = Tensor, torch.nn.Parameter  # a subclass, such as a sharded or quantised tensor, has no plain memory


def runs_on(device: torch.device, dtype: torch.dtype) -> bool:
    return ENABLED and device.type == "cpu" and dtype == torch.float32


def accepts(*tensors: Tensor) -> bool:
    """Whether these are plain fp32 tensors in main memory, whose last axis is a multiple of `LANES`."""
    if not ENABLED:
        return False
    for tensor in tensors:
        is_plain = type(tensor) in _PLAIN_TYPES and tensor.is_cpu and tensor.dtype == torch.float32
        if not is_plain or tensor.ndim == 0 or tensor.shape[-1] % LANES:
            return False
    return True


def accepts_heads(query: Tensor, key: Tensor, value: Tensor) -> bool:
    """Whether the attention kernel takes these tensors, each [1, heads, tokens, dim]."""
    return accepts(query, key, value) and key.shape[3] <= MAX_HEAD_DIM


def __getattr__(name: str) -> ModuleType:
    """Imports a kernel's module at its first use: Numba is slow to import, and other platforms do not install it."""
    if name not in ("attention", "products", "rowwise", "softmax"):
        raise AttributeError(name)
    return importlib.import_module(f"{__name__}.{name}")
