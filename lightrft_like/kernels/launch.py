"""Running a kernel on torch's own OpenMP threads. A second pool would fight them for the cores."""

import ctypes
import functools
import struct
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import llvmlite.binding
import numba
import numpy as np
import torch
from llvmlite import ir
from numba import types

from lightrft_like.kernels.vectors import external, inlined, instruction

_openmp = ctypes.CDLL(None)
_openmp.GOMP_parallel.argtypes = ctypes.c_void_p, ctypes.c_char_p, ctypes.c_uint, ctypes.c_uint
for _name in ("omp_get_thread_num", "omp_get_num_threads"):
    llvmlite.binding.add_symbol(f"torch_{_name}", ctypes.cast(_openmp[_name], ctypes.c_void_p).value)

thread = instruction(types.int32)(lambda builder: external(builder, "torch_omp_get_thread_num", ir.IntType(32)))
threads = instruction(types.int32)(lambda builder: external(builder, "torch_omp_get_num_threads", ir.IntType(32)))

_SOURCE = zlib.crc32(b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py"))))
_POINTERS = {torch.float32: types.CPointer(types.float32), torch.int64: types.CPointer(types.int64)}
_NUMBERS = {int: ("q", types.int64), float: ("f", types.float32)}


@inlined
def share(size: int, unit: int) -> range:
    """This thread's part of `range(0, size, unit)`."""
    count = size // unit
    return range(count * thread() // threads() * unit, count * (thread() + 1) // threads() * unit, unit)


def blank(like: torch.Tensor) -> torch.Tensor:
    """For a result that waits for the backward pass. torch asks glibc for aligned blocks, which never fit the hole
    that a temporary of the same size has left. NumPy's do."""
    return torch.from_numpy(np.empty(like.shape, np.float32))


def kernel(function: Callable[[Any], None]) -> Callable[..., None]:
    """Every thread runs `function`, which finds its arguments as a tuple in `packed[0]`, with pointers for tensors.

    Nothing checks bounds in there, so the caller answers for the shapes.
    """
    function.__qualname__ += f"_{_SOURCE:x}"  # Numba's cache would miss a change to what it calls in another file

    @functools.cache
    def compiled(*kinds: Any) -> tuple[Any, struct.Struct]:
        codes, members = zip(*(_NUMBERS.get(kind) or ("P", _POINTERS[kind]) for kind in kinds), strict=True)
        make = functools.partial(numba.cfunc, types.void(types.CPointer(types.Tuple(members))), error_model="numpy")
        try:
            entry = make(cache=True)(function)
        except (RuntimeError, OSError):  # no folder can be written
            entry = make()(function)
        return entry, struct.Struct("".join(codes))

    def run(*arguments: Any) -> None:
        kinds: list[Any] = []
        values = []
        for argument in arguments:
            if (kind := type(argument)) not in _NUMBERS:
                address = argument.data_ptr()  # 0 if sharding has freed it
                assert argument.is_cpu and argument.is_contiguous() and (address or not argument.numel())
                kind, argument = argument.dtype, address
            kinds.append(kind)
            values.append(argument)
        entry, layout = compiled(*kinds)
        _openmp.GOMP_parallel(entry.address, layout.pack(*values), torch.get_num_threads(), 0)

    return run
