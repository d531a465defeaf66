"""A vector of floats for Numba, which by itself would not keep a tile of them in registers."""

import math
import operator
from collections.abc import Callable
from typing import Any, TypeAlias

from llvmlite import ir
from numba import njit, types
from numba.core import cgutils
from numba.extending import intrinsic, models, overload, register_model

from lightrft_like.kernels import LANES, MAX_DIM

Vector: TypeAlias = Any
Floats: TypeAlias = Any  # a pointer
Integers: TypeAlias = Any  # a pointer
inlined = njit(forceinline=True, error_model="numpy")

_FLOAT, _INT = ir.FloatType(), ir.IntType(32)
_LANES, _BITS = ir.VectorType(_FLOAT, LANES), ir.VectorType(_INT, LANES)


class _VectorType(types.Type):
    pass


@register_model(_VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Any) -> None:
        super().__init__(manager, kind, _LANES)


_vector, _floats = _VectorType("Vector"), types.CPointer(types.float32)


def instruction(result: Any, *kinds: Any) -> Callable[[Callable[..., Any]], Any]:
    """Makes a Numba function of one that emits LLVM code. A number given for a vector fills all its lanes."""

    def define(emit: Callable[..., Any]) -> Any:
        def generate(context: Any, builder: Any, signature: Any, packed: Any) -> Any:
            values = []
            for value, given, kind in zip(
                cgutils.unpack_tuple(builder, packed[0]), signature.args[0], kinds, strict=True
            ):
                if kind == _vector != given:
                    one = builder.insert_element(
                        _LANES(None), context.cast(builder, value, given, types.float32), _INT(0)
                    )
                    values.append(builder.shuffle_vector(one, one, _BITS(None)))
                else:
                    values.append(context.cast(builder, value, given, kind))
            emitted = emit(builder, *values)
            return context.get_dummy_value() if result == types.void else emitted

        return intrinsic(lambda _, *given: (result(types.StarArgTuple(given)), generate))

    return define


def external(builder: Any, name: str, result: Any, *values: Any, **options: Any) -> Any:
    kind = ir.FunctionType(result, [value.type for value in values])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), values, **options)


@instruction(_vector, _floats)
def load(builder: Any, place: Any) -> Any:
    return builder.load(builder.bitcast(place, _LANES.as_pointer()), align=4)


@instruction(types.void, _floats, _vector)
def store(builder: Any, place: Any, vector: Any) -> None:
    builder.store(vector, builder.bitcast(place, _LANES.as_pointer()), align=4)


@instruction(types.void, _floats)
def prefetch(builder: Any, place: Any) -> None:
    """Into the second-level cache. Any address is allowed."""
    external(builder, "llvm.prefetch.p0", ir.VoidType(), place, _INT(0), _INT(2), _INT(1))


@instruction(_floats)
def scratch(builder: Any) -> Any:
    """`MAX_DIM` vectors on the calling function's stack."""
    return builder.bitcast(cgutils.alloca_once(builder, _LANES, MAX_DIM), _FLOAT.as_pointer())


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
    return builder.select(builder.fcmp_ordered("<", left, right), then, otherwise)


@instruction(_vector, _vector)
def _as_exponent(builder: Any, vector: Any) -> Any:
    return builder.bitcast(builder.shl(builder.bitcast(vector, _BITS), _BITS([23] * LANES)), _LANES)


@instruction(_floats, _floats, types.intp)
def _advanced(builder: Any, place: Any, count: Any) -> Any:
    return builder.gep(place, [count])


def _define(symbol: Any, name: str) -> None:
    # "contract" lets a product and a sum become one instruction. Nothing is reordered, and a NaN stays one.
    apply = instruction(_vector, _vector, _vector)(lambda b, x, y: getattr(b, name)(x, y, flags=["contract"]))
    overload(symbol)(lambda x, y: (lambda x, y: apply(x, y)) if _vector in (x, y) else None)


for _symbol in ("add", "sub", "mul", "truediv"):
    _define(getattr(operator, _symbol), "f" + _symbol[-3:])
overload(operator.add)(lambda x, y: (lambda x, y: _advanced(x, y)) if x == _floats else None)

_ROUNDER = 1.5 * 2**23 + 127  # a sum with this has an integer in its last bits, with the bias of an exponent
_LOG_2 = math.log(2)
_COARSE = 355 / 512  # near log 2, and so short that its multiples are exact


@inlined
def exp(x: Vector) -> Vector:
    """2^n times a short series. It is exactly 0 from -88 down, and stops growing at 88."""
    x = if_less(x, -88, -88, if_less(88, x, 88, x))
    rounded = x * (1 / _LOG_2) + _ROUNDER
    n = rounded - _ROUNDER
    rest = x - n * _COARSE - n * (_LOG_2 - _COARSE)
    series = filled(1 / 5040)
    for factor in (1 / 720, 1 / 120, 1 / 24, 1 / 6, 1 / 2, 1.0, 1.0):
        series = series * rest + factor
    return series * _as_exponent(rounded)
