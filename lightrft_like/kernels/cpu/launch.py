"""Running a kernel on torch's own OpenMP threads. A second thread pool would compete with them for the cores."""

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

from lightrft_like.kernels.cpu.vectors import external, inlined, instruction

_openmp = ctypes.CDLL(None)  # the symbols that this process has loaded, which include torch's OpenMP
_openmp.GOMP_parallel.argtypes = ctypes.c_void_p, ctypes.c_char_p, ctypes.c_uint, ctypes.c_uint
for _name in ("omp_get_thread_num", "omp_get_num_threads"):
    llvmlite.binding.add_symbol(f"torch_{_name}", ctypes.cast(_openmp[_name], ctypes.c_void_p).value)

_SOURCE_CHECKSUM = zlib.crc32(b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py"))))
# How an argument is passed, by its Python type or its tensor's dtype: the code for `struct`, and Numba's type.
_ARGUMENT_TYPES = {
    int: ("q", types.int64),
    float: ("f", types.float32),
    torch.float32: ("P", types.CPointer(types.float32)),
    torch.int64: ("P", types.CPointer(types.int64)),
}


@instruction(types.int32)
def thread_index(builder: Any) -> Any:
    return external(builder, "torch_omp_get_thread_num", ir.IntType(32))


@instruction(types.int32)
def thread_count(builder: Any) -> Any:
    return external(builder, "torch_omp_get_num_threads", ir.IntType(32))


@inlined
def thread_range(size: int, step: int) -> range:
    """This thread's part of `range(0, size, step)`."""
    count = size // step
    start = count * thread_index() // thread_count()
    stop = count * (thread_index() + 1) // thread_count()
    return range(start * step, stop * step, step)


def empty_output(like: torch.Tensor) -> torch.Tensor:
    """`torch.empty_like` for a result that lives until the backward pass.

    torch asks glibc for aligned blocks, which never fit the hole that a freed tensor of the same size has left, so the
    heap fragments. NumPy's blocks do fit.
    """
    return torch.from_numpy(np.empty(like.shape, np.float32))


def kernel(function: Callable[[Any], None]) -> Callable[..., None]:
    """Makes a launcher, on whose call every thread runs `function(arguments)`.

    `arguments[0]` is the tuple of the launcher's arguments, with a pointer for each tensor. Nothing checks bounds in a
    kernel, so the caller must check the shapes.
    """
    # Numba's disk cache would miss a change to a function in another file, so the name depends on all the files.
    function.__qualname__ += f"_{_SOURCE_CHECKSUM:x}"

    @functools.cache
    def compile_for(*kinds: Any) -> tuple[Any, struct.Struct]:
        codes, numba_types = zip(*(_ARGUMENT_TYPES[kind] for kind in kinds), strict=True)
        signature = types.void(types.CPointer(types.Tuple(numba_types)))
        try:
            compiled = numba.cfunc(signature, error_model="numpy", cache=True)(function)
        except (RuntimeError, OSError):  # no folder can be written
            compiled = numba.cfunc(signature, error_model="numpy")(function)
        return compiled, struct.Struct("".join(codes))

    def launch(*arguments: Any) -> None:
        kinds: list[Any] = []
        values = []
        for argument in arguments:
            kind = type(argument)
            if kind is int or kind is float:
                kinds.append(kind)
                values.append(argument)
            else:
                address = argument.data_ptr()  # 0 if sharding has freed the tensor's memory
                assert argument.is_cpu and argument.is_contiguous() and (address or not argument.numel())
                kinds.append(argument.dtype)
                values.append(address)
        compiled, layout = compile_for(*kinds)
        _openmp.GOMP_parallel(compiled.address, layout.pack(*values), torch.get_num_threads(), 0)

    return launch
