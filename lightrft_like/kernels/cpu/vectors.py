"""A SIMD vector type for Numba, which by itself would not keep a tile of floats in registers.

A vector has `LANES` floats, and takes + - * / with vectors and numbers. Pointers add integers, as in C.
"""

import math
import operator
from collections.abc import Callable
from typing import Any, TypeAlias

from llvmlite import ir
from numba import njit, types
from numba.core import cgutils
from numba.extending import intrinsic, models, overload, register_model

from lightrft_like.kernels.cpu import LANES, MAX_HEAD_DIM

Vector: TypeAlias = Any
Floats: TypeAlias = Any  # a pointer
Integers: TypeAlias = Any  # a pointer
inlined = njit(forceinline=True, error_model="numpy")

# LLVM's types.
_FLOAT = ir.FloatType()
_INT = ir.IntType(32)
_FLOAT_VECTOR = ir.VectorType(_FLOAT, LANES)
_INT_VECTOR = ir.VectorType(_INT, LANES)


class _VectorType(types.Type):
    pass


@register_model(_VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Any) -> None:
        super().__init__(manager, kind, _FLOAT_VECTOR)


# Numba's types.
_vector = _VectorType("Vector")
_floats = types.CPointer(types.float32)


def instruction(result: Any, *kinds: Any) -> Callable[[Callable[..., Any]], Any]:
    """Turns a function that emits LLVM code into one that kernels can call.

    `result` and `kinds` are Numba's types of its result and arguments. A number given for a vector fills all its lanes.
    """

    def define(emit: Callable[..., Any]) -> Any:
        def generate(context: Any, builder: Any, signature: Any, packed: Any) -> Any:
            arguments = cgutils.unpack_tuple(builder, packed[0])
            values = []
            for value, given_kind, kind in zip(arguments, signature.args[0], kinds, strict=True):
                if kind == _vector and given_kind != _vector:
                    number = context.cast(builder, value, given_kind, types.float32)
                    first_lane = builder.insert_element(_FLOAT_VECTOR(None), number, _INT(0))
                    values.append(builder.shuffle_vector(first_lane, first_lane, _INT_VECTOR(None)))
                else:
                    values.append(context.cast(builder, value, given_kind, kind))
            emitted = emit(builder, *values)
            return context.get_dummy_value() if result == types.void else emitted

        return intrinsic(lambda _, *given: (result(types.StarArgTuple(given)), generate))

    return define


def external(builder: Any, name: str, result: Any, *values: Any, **options: Any) -> Any:
    """Emits a call of the function or LLVM intrinsic with this name."""
    kind = ir.FunctionType(result, [value.type for value in values])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), values, **options)


@instruction(_vector, _floats)
def load(builder: Any, pointer: Any) -> Any:
    return builder.load(builder.bitcast(pointer, _FLOAT_VECTOR.as_pointer()), align=4)


@instruction(types.void, _floats, _vector)
def store(builder: Any, pointer: Any, vector: Any) -> None:
    builder.store(vector, builder.bitcast(pointer, _FLOAT_VECTOR.as_pointer()), align=4)


@instruction(types.void, _floats)
def prefetch(builder: Any, pointer: Any) -> None:
    """Asks for a cache line to be loaded into L2. Any address is allowed."""
    external(builder, "llvm.prefetch.p0", ir.VoidType(), pointer, _INT(0), _INT(2), _INT(1))


@instruction(_floats)
def scratch(builder: Any) -> Any:
    """An uninitialised buffer of `MAX_HEAD_DIM` vectors on the calling function's stack."""
    return builder.bitcast(cgutils.alloca_once(builder, _FLOAT_VECTOR, MAX_HEAD_DIM), _FLOAT.as_pointer())


@instruction(_vector, _vector)
def filled(_: Any, number: Any) -> Any:
    return number


@instruction(types.float32, _vector)
def total(builder: Any, vector: Any) -> Any:
    return external(builder, f"llvm.vector.reduce.fadd.v{LANES}f32", _FLOAT, _FLOAT(0), vector, fastmath=["reassoc"])


@instruction(types.float32, _vector)
def largest(builder: Any, vector: Any) -> Any:
    return external(builder, f"llvm.vector.reduce.fmax.v{LANES}f32", _FLOAT, vector)


@instruction(_vector, _vector, _vector, _vector, _vector)
def if_less(builder: Any, left: Any, right: Any, then: Any, otherwise: Any) -> Any:
    """`then if left < right else otherwise`, lane by lane."""
    return builder.select(builder.fcmp_ordered("<", left, right), then, otherwise)


@instruction(_vector, _vector)
def _as_exponent(builder: Any, vector: Any) -> Any:
    """Shifts the last bits of each float into its exponent."""
    return builder.bitcast(builder.shl(builder.bitcast(vector, _INT_VECTOR), _INT_VECTOR([23] * LANES)), _FLOAT_VECTOR)


@instruction(_floats, _floats, types.intp)
def _advanced(builder: Any, pointer: Any, count: Any) -> Any:
    return builder.gep(pointer, [count])


def _define_operator(symbol: Any, llvm_name: str) -> None:
    # "contract" lets a product and a sum become one instruction. Nothing is reordered, and a NaN stays one.
    apply = instruction(_vector, _vector, _vector)(lambda b, x, y: getattr(b, llvm_name)(x, y, flags=["contract"]))
    overload(symbol)(lambda x, y: (lambda x, y: apply(x, y)) if _vector in (x, y) else None)


_define_operator(operator.add, "fadd")
_define_operator(operator.sub, "fsub")
_define_operator(operator.mul, "fmul")
_define_operator(operator.truediv, "fdiv")
overload(operator.add)(lambda x, y: (lambda x, y: _advanced(x, y)) if x == _floats else None)

# Adding this rounds a float to an integer, and leaves that in the last bits with an exponent's bias of 127.
_ROUNDER = 1.5 * 2**23 + 127
_LOG_2 = math.log(2)
_COARSE_LOG_2 = 355 / 512  # log 2 with so few bits that its multiples are exact in fp32


@inlined
def exp(x: Vector) -> Vector:
    """2^n times the Taylor series of exp(x - n log 2). It is exactly 0 from -88 down, and stops growing at 88."""
    x = if_less(x, -88, -88, if_less(88, x, 88, x))
    rounded = x * (1 / _LOG_2) + _ROUNDER
    n = rounded - _ROUNDER
    rest = x - n * _COARSE_LOG_2 - n * (_LOG_2 - _COARSE_LOG_2)
    series = filled(1 / 5040)
    for factor in (1 / 720, 1 / 120, 1 / 24, 1 / 6, 1 / 2, 1.0, 1.0):
        series = series * rest + factor
    return series * _as_exponent(rounded)
