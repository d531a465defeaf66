"""fp32 kernels for x86 Linux, which Numba compiles at their first use and keeps on disk."""

import ctypes
import importlib.util
import os
import sys
from types import ModuleType
from typing import TYPE_CHECKING

import torch
from torch import Tensor

if TYPE_CHECKING:
    from lightrft_like.kernels import attention, products, rotary, rowwise, softmax  # noqa: F401

MAX_DIM = 256  # of an attention head
LANES = 16  # floats in a vector: one cache line, and one or two registers
_PLAIN = Tensor, torch.nn.Parameter
AVAILABLE = bool(
    os.environ.get("LIGHTRFT_CPU_KERNELS") != "0"
    and sys.platform == "linux"
    and torch.backends.cpu.get_cpu_capability().startswith("AVX")
    and hasattr(ctypes.CDLL(None), "GOMP_parallel")
    and importlib.util.find_spec("numba")
)


def serve(*tensors: Tensor) -> bool:
    """Whether these are whole fp32 tensors in main memory, with rows of whole vectors."""
    return AVAILABLE and all(
        type(t) in _PLAIN and t.is_cpu and t.dtype == torch.float32 and t.ndim and not t.shape[-1] % LANES
        for t in tensors
    )


def __getattr__(name: str) -> ModuleType:
    """Numba is slow to import, and other platforms do not install it."""
    if name not in ("attention", "products", "rotary", "rowwise", "softmax"):
        raise AttributeError(name)
    return importlib.import_module(f"{__name__}.{name}")
