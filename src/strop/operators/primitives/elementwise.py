"""Elementwise primitives. Operands broadcast as in NumPy, and must have one element type.

A Python number or a dimension takes the type of the other operands. Integer arithmetic wraps. Float steps are never
contracted: only `mul_add` may round once where it says two operations.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from strop.errors import ModelError
from strop.ir import Expr, Shape, TensorType, Value
from strop.ir.dims import bounds
from strop.operators.registry import PRIMITIVES, Primitive, apply, constant
from strop.operators.sizes import arithmetic as sizes
from strop.operators.sizes.broadcasting import broadcast_size

FLOAT, INTEGER, NUMBER, BITS, ANY = "f", "iu", "fiu", "iub", "fiub"


def is_native(dtype: np.dtype) -> bool:
    """Whether primitives compute in this type. Others (complex, bfloat16, float8, int4) only move and `bitcast`."""
    return dtype.kind in ANY and dtype.type.__module__ == "numpy"


def broadcast_shapes(*shapes: Shape) -> Shape:
    result: list[Any] = [1] * max(map(len, shapes))
    for shape in shapes:
        for axis, dim in enumerate(shape, len(result) - len(shape)):
            if result[axis] == 1:
                result[axis] = dim
            elif dim is not result[axis] and dim != 1 and dim != result[axis]:
                problem = f"shapes {' and '.join(str(list(each)) for each in shapes)} do not broadcast"
                result[axis] = broadcast_size(result[axis], dim, problem)
    return tuple(result)


def as_values(*operands: Any) -> list[Value]:
    """Arrays and numbers as constants; Python numbers take the type of the first tensor."""
    typed = [operand for operand in operands if hasattr(operand, "dtype")]
    dtype = typed[0].dtype if typed else np.dtype(np.float32) if float in map(type, operands) else None
    return [_as_value(operand, dtype) for operand in operands]


def _as_value(operand: Any, dtype: np.dtype | None) -> Value:
    if isinstance(operand, Value):
        return operand
    if hasattr(operand, "dtype") or dtype is None:
        return constant(operand)
    if isinstance(operand, Expr) and dtype.kind == "f":
        return cast(constant(operand), dtype)
    if isinstance(operand, float) and dtype.kind in BITS and not operand.is_integer():
        raise ModelError(f"{operand} is not a value of {dtype}")
    return constant(operand, dtype)


def _common_type(name: str, kinds: str, types: Sequence[TensorType]) -> np.dtype:
    dtype = types[0].dtype
    if any(type.dtype != dtype for type in types):
        raise ModelError(f"{name} needs operands of one type, not {' and '.join(t.dtype.name for t in types)}")
    if dtype.kind not in kinds or not is_native(dtype):
        raise ModelError(f"{name} does not take {dtype.name}")
    return dtype


def _define(
    name: str,
    count: int,
    kinds: str,
    compute: Callable[..., Any],
    on_dims: Callable[..., Any] | None = None,
    result: Any = None,
) -> Callable[..., Value]:
    def infer(*types: TensorType) -> TensorType:
        if len(types) != count:
            raise ModelError(f"{name} takes {count} operand(s), not {len(types)}")
        dtype = _common_type(name, kinds, types)
        return TensorType(result or dtype, broadcast_shapes(*[type.shape for type in types]))

    def function(*operands: Any) -> Value:
        return apply(name, *as_values(*operands))

    PRIMITIVES[name] = Primitive("elementwise", infer, compute, on_dims and _each(on_dims))
    function.__name__ = name
    return function


def _each(function: Callable[..., Any]) -> Callable[..., Any]:
    def on_dims(*arrays: np.ndarray) -> list[Any] | None:
        results = [function(*elements) for elements in zip(*[array.flat for array in np.broadcast_arrays(*arrays)])]
        return None if any(result is None for result in results) else results

    return on_dims


def _precise(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function` computed in float64 and rounded once, so that the reference is as good as the type allows."""
    return lambda *arrays: np.asarray(function(*[a.astype(np.float64) for a in arrays])).astype(arrays[0].dtype)


def _div(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b


def _leading_zeros(x: np.ndarray) -> np.ndarray:
    bits = x.view(f"u{x.itemsize}")
    for shift in (1, 2, 4, 8, 16, 32):
        bits = bits | (bits >> shift)
    return (8 * x.itemsize - np.bitwise_count(bits)).astype(x.dtype)


def _mul_shift(x: np.ndarray, multiplier: np.ndarray, shift: np.ndarray) -> np.ndarray:
    shift = shift.astype(np.int64) & 63
    return ((x.astype(np.int64) * multiplier + ((np.int64(1) << shift) >> 1)) >> shift).astype(x.dtype)


add = _define("add", 2, NUMBER, np.add, operator.add)
sub = _define("sub", 2, NUMBER, np.subtract, operator.sub)
mul = _define("mul", 2, NUMBER, np.multiply, operator.mul)
mul_add = _define("mul_add", 3, FLOAT, lambda a, b, c: a * b + c)
# Integer `div` truncates, `rem` takes the dividend's sign, and both give 0 for a zero divisor.
div = _define("div", 2, NUMBER, _div, sizes.quotient)
rem = _define("rem", 2, NUMBER, np.fmod, sizes.remainder)
neg = _define("neg", 1, NUMBER, np.negative, operator.neg)
absolute = _define("absolute", 1, NUMBER, np.abs, lambda a: sizes.larger(a, -a))
# A NaN in either operand is the result.
minimum = _define("minimum", 2, ANY, np.minimum, sizes.smaller)
maximum = _define("maximum", 2, ANY, np.maximum, sizes.larger)

equal = _define("equal", 2, ANY, np.equal, lambda a, b: 1 - sizes.differs(a, b), bool)
not_equal = _define("not_equal", 2, ANY, np.not_equal, sizes.differs, bool)
less = _define("less", 2, ANY, np.less, sizes.less, bool)
less_equal = _define("less_equal", 2, ANY, np.less_equal, lambda a, b: 1 - sizes.less(b, a), bool)

bit_and = _define("bit_and", 2, BITS, np.bitwise_and)
bit_or = _define("bit_or", 2, BITS, np.bitwise_or)
bit_xor = _define("bit_xor", 2, BITS, np.bitwise_xor)
bit_not = _define("bit_not", 1, BITS, np.invert)
# A count that is negative or past the width shifts every bit out. Signed types shift right arithmetically.
shift_left = _define("shift_left", 2, INTEGER, np.left_shift)
shift_right = _define("shift_right", 2, INTEGER, np.right_shift)
leading_zeros = _define("leading_zeros", 1, INTEGER, _leading_zeros)
# On int32: (x * multiplier + 2**(shift - 1)) >> shift, computed in 64 bits, for shifts from 0 to 62.
mul_shift = _define("mul_shift", 3, "i", _mul_shift)

floor = _define("floor", 1, FLOAT, np.floor)
ceil = _define("ceil", 1, FLOAT, np.ceil)
trunc = _define("trunc", 1, FLOAT, np.trunc)
round_even = _define("round_even", 1, FLOAT, np.rint)
sqrt = _define("sqrt", 1, FLOAT, np.sqrt)

exp = _define("exp", 1, FLOAT, _precise(np.exp))
expm1 = _define("expm1", 1, FLOAT, _precise(np.expm1))
log = _define("log", 1, FLOAT, _precise(np.log))
log1p = _define("log1p", 1, FLOAT, _precise(np.log1p))
power = _define("power", 2, FLOAT, _precise(np.power))
sigmoid = _define("sigmoid", 1, FLOAT, _precise(lambda x: np.exp(-np.logaddexp(0, -x))))
erf = _define("erf", 1, FLOAT, _precise(np.vectorize(math.erf, otypes=[float])))
sin = _define("sin", 1, FLOAT, _precise(np.sin))
cos = _define("cos", 1, FLOAT, _precise(np.cos))
tan = _define("tan", 1, FLOAT, _precise(np.tan))
asin = _define("asin", 1, FLOAT, _precise(np.arcsin))
acos = _define("acos", 1, FLOAT, _precise(np.arccos))
atan = _define("atan", 1, FLOAT, _precise(np.arctan))
atan2 = _define("atan2", 2, FLOAT, _precise(np.arctan2))
sinh = _define("sinh", 1, FLOAT, _precise(np.sinh))
cosh = _define("cosh", 1, FLOAT, _precise(np.cosh))
tanh = _define("tanh", 1, FLOAT, _precise(np.tanh))
asinh = _define("asinh", 1, FLOAT, _precise(np.arcsinh))
acosh = _define("acosh", 1, FLOAT, _precise(np.arccosh))
atanh = _define("atanh", 1, FLOAT, _precise(np.arctanh))


def clamp(x: Value, low: Any, high: Any) -> Value:
    """`x` held between the bounds; `None` leaves that side open."""
    x = x if low is None else maximum(x, low)
    return x if high is None else minimum(x, high)


def round_half_away(x: Value) -> Value:
    """Round to the nearest whole number, with ties going away from zero.

    Just under a half is added, so that the sum never rounds up to a whole number that `x` should not reach.
    """
    half = constant(np.nextafter(x.dtype.type(0.5), x.dtype.type(0)))
    return trunc(x + where(x < 0, -half, half))


def where(condition: Any, a: Any, b: Any) -> Value:
    return apply("where", *as_values(condition), *as_values(a, b))


def _where_type(condition: TensorType, a: TensorType, b: TensorType) -> TensorType:
    if condition.dtype != bool or a.dtype != b.dtype:
        raise ModelError(f"where needs a bool condition and two choices of one type, not {condition}, {a} and {b}")
    return TensorType(a.dtype, broadcast_shapes(condition.shape, a.shape, b.shape))


def cast(x: Value, dtype: DTypeLike) -> Value:
    """`x` as another type.

    Integers wrap. A float becomes an integer by truncation, saturating, with NaN as 0. Nonzero is true.
    """
    return x if x.dtype == dtype else apply("cast", x, dtype=np.dtype(dtype))


def _cast_type(x: TensorType, dtype: np.dtype) -> TensorType:
    if not (is_native(x.dtype) and is_native(dtype)):
        raise ModelError(f"cast does not convert {x.dtype.name} to {dtype.name}")
    return TensorType(dtype, x.shape)


def _cast(x: np.ndarray, dtype: np.dtype) -> np.ndarray:
    if x.dtype.kind != "f" or dtype.kind not in INTEGER:
        return x.astype(dtype)
    span, wide = np.iinfo(dtype), np.nan_to_num(x.astype(np.float64))
    over = wide >= float(span.max)
    return np.where(over, dtype.type(span.max), np.where(over, 0, np.maximum(wide, span.min)).astype(dtype))


def _cast_dims(x: np.ndarray, dtype: np.dtype) -> Any:
    if dtype == bool:
        return [sizes.differs(dim, 0) for dim in x.flat]
    return x if dtype.itemsize >= 4 or all(0 <= end < 128 for dim in x.flat for end in bounds(dim)) else None


def bitcast(x: Value, dtype: DTypeLike) -> Value:
    """The same bits as another type of the same width."""
    return x if x.dtype == dtype else apply("bitcast", x, dtype=np.dtype(dtype))


def _bitcast_type(x: TensorType, dtype: np.dtype) -> TensorType:
    if x.dtype.itemsize != dtype.itemsize or bool in (x.dtype, dtype):
        raise ModelError(f"the bits of {x.dtype.name} cannot be read as {dtype.name}")
    return TensorType(dtype, x.shape)


PRIMITIVES["where"] = Primitive("elementwise", _where_type, np.where, _each(sizes.select))
PRIMITIVES["cast"] = Primitive("elementwise", _cast_type, _cast, _cast_dims)
PRIMITIVES["bitcast"] = Primitive("elementwise", _bitcast_type, lambda x, dtype: x.view(dtype))
