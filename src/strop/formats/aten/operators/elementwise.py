"""Arithmetic, comparisons and logic."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from strop.errors import ModelError
from strop.formats.aten.operators.define import FLOAT32, define, operand, operator
from strop.ir import Node, Value
from strop.operators import primitives as p
from strop.operators.layers import activations
from strop.operators.layers.activations import isinf, isnan
from strop.operators.numbers.complex_numbers import join_complex, magnitude
from strop.operators.numbers.halves import is_half, unrounded
from strop.operators.numbers.narrow_types import convert, widen
from strop.operators.tensors.indexing import checked_divisor

KINDS = {"b": 0, "u": 1, "i": 1, "f": 2}


def pointwise(function: Callable[..., Value], names: str) -> None:
    """Register a function whose operands all have the type of its result. Truths are added and multiplied as bytes."""

    def apply(*args: Any, dtype: np.dtype, **kwargs: Any) -> Value:
        values = [None if x is None else operand(x, dtype) for x in args]
        if dtype == bool:
            values = [None if x is None else p.cast(x, np.uint8) for x in values]
        return function(*values, **kwargs)

    define(apply, names, sizes=False)


def both(*names: str) -> str:
    """The overloads for a tensor and for a number as the second operand."""
    return " ".join(f"{name}.Tensor {name}.Scalar" for name in names)


def common_type(*operands: Any) -> np.dtype:
    """PyTorch's promotion: tensors of rank 0 count only if they are of a higher kind, and Python numbers likewise."""
    ranked = [
        (KINDS.get(x.dtype.kind, 2), 2 if x.rank else 1, x.dtype)
        if isinstance(x, Value)
        else (KINDS[np.dtype(type(x)).kind], 0, FLOAT32 if isinstance(x, float) else np.dtype(type(x)))
        for x in operands
    ]
    best = max(each[:2] for each in ranked)
    dtypes = {each[2] for each in ranked if each[:2] == best}
    return dtypes.pop() if len(dtypes) == 1 else np.result_type(*[FLOAT32 if is_half(x) else x for x in dtypes])


def _rounding(function: Callable[[Value], Value]) -> Callable[[Value], Value]:
    return lambda x: function(x) if x.dtype.kind == "f" else x


def signbit(x: Value) -> Value:
    return (p.bitcast(x, f"i{x.dtype.itemsize}") if x.dtype.kind == "f" else p.cast(x, np.int64)) < 0


def copysign(size: Value, sign: Value) -> Value:
    return p.where(signbit(sign), -abs(size), abs(size))


def _scaled(x: Value, alpha: Any) -> Value:
    return x if not isinstance(alpha, Value) and alpha == 1 else x * operand(alpha, x.dtype)


def floor_divide(a: Value, b: Value) -> Value:
    """Python's, which on floats starts from the exact remainder: `1 // 0.1` is 9."""
    if a.dtype.kind != "f":
        return a // checked_divisor(b)
    rest = p.rem(a, b)
    quotient = (a - rest) / b - p.cast(p.not_equal(rest, 0) & ((b < 0) ^ (rest < 0)), a.dtype)
    whole = p.floor(quotient)
    whole = p.where(quotient - whole > 0.5, whole + 1, whole)
    return p.where(p.equal(b, 0), a / b, p.where(p.equal(quotient, 0), copysign(quotient, a / b), whole))


def _divide(a: Value, b: Value, rounding_mode: str | None = None) -> Value:
    if rounding_mode == "floor":
        return floor_divide(a, b)
    quotient = p.div(a, checked_divisor(b))
    return p.trunc(quotient) if rounding_mode == "trunc" and a.dtype.kind == "f" else quotient


@operator("pow.Tensor_Scalar pow.Tensor_Tensor pow.Scalar", sizes=False)
def power(base: Any, exponent: Any, *, dtype: np.dtype) -> Value:
    dtype = np.dtype(np.uint8) if dtype == bool else dtype
    x = operand(base, dtype)
    if isinstance(exponent, Value) or exponent > 0.5:
        return x ** operand(exponent, dtype)
    if dtype.kind != "f" and exponent < 0:
        raise ModelError("integers cannot be raised to a negative power")
    shortcuts = {0.5: p.sqrt, -0.5: activations.rsqrt, -1: lambda x: 1 / x, -2: lambda x: 1 / (x * x)}
    return shortcuts[exponent](x) if exponent in shortcuts else x ** operand(exponent, dtype)


@operator("abs", exact=True, sizes=False)
def absolute(x: Value) -> Value:
    """A spectrogram takes it of complex numbers."""
    if x.dtype == np.complex64:
        return magnitude(x)
    if x.dtype.kind == "c":
        raise ModelError(f"{x.dtype} is not supported")
    return x if x.dtype == bool else p.absolute(unrounded(x))


def _round(x: Value, decimals: int = 0) -> Value:
    if x.dtype.kind != "f" or decimals == 0:
        return _rounding(p.round_even)(x)
    scale = 10.0 ** abs(decimals)
    return p.round_even(x * scale) / scale if decimals > 0 else p.round_even(x / scale) * scale


def _hypot(a: Value, b: Value) -> Value:
    large, small = p.maximum(abs(a), abs(b)), p.minimum(abs(a), abs(b))
    ratio = p.where(p.equal(large, 0), 0, small / large)
    return p.where(isinf(a) | isinf(b), math.inf, large * p.sqrt(1 + ratio * ratio))


def _nextafter(a: Value, b: Value) -> Value:
    bits = p.bitcast(a, f"i{a.dtype.itemsize}")
    moved = p.bitcast(p.where((a < b) ^ (a < 0), bits + 1, bits - 1), a.dtype)
    moved = p.where(p.equal(a, 0), copysign(p.constant(np.finfo(a.dtype).smallest_subnormal), b), moved)
    return p.where(isnan(a) | isnan(b), math.nan, p.where(p.equal(a, b), b, moved))


def _ignoring_nan(function: Callable[[Value, Value], Value]) -> Callable[[Value, Value], Value]:
    return lambda a, b: p.where(isnan(a), b, p.where(isnan(b), a, function(a, b)))


UNARY: dict[str, Callable[[Value], Value]] = {
    "acos": p.acos,
    "acosh": p.acosh,
    "angle": lambda x: p.where(isnan(x), x, p.where(x < 0, p.constant(math.pi, x.dtype), 0)),
    "asin": p.asin,
    "asinh": p.asinh,
    "atan": p.atan,
    "atanh": p.atanh,
    "ceil": _rounding(p.ceil),
    "cos": p.cos,
    "cosh": p.cosh,
    "erf": p.erf,
    "exp": p.exp,
    "exp2": lambda x: p.power(2, x),
    "expm1": p.expm1,
    "floor": _rounding(p.floor),
    "log": p.log,
    "log10": lambda x: p.cast(p.log(p.cast(x, float)) / math.log(10), x.dtype),
    "log1p": p.log1p,
    "log2": lambda x: p.cast(p.log(p.cast(x, float)) / math.log(2), x.dtype),
    "neg": p.neg,
    "reciprocal": lambda x: 1 / x,
    "rsqrt": activations.rsqrt,
    "sigmoid": p.sigmoid,
    "sign": lambda x: p.where(isnan(x), 0, activations.sign(x)),
    "sin": p.sin,
    "sinh": p.sinh,
    "sqrt": p.sqrt,
    "square": lambda x: x * x,
    "tan": p.tan,
    "tanh": p.tanh,
    "trunc": _rounding(p.trunc),
}
for name, unary in UNARY.items():
    pointwise(unary, name)

pointwise(lambda a, b, alpha=1: a + _scaled(b, alpha), both("add"))
pointwise(lambda a, b, alpha=1: a - _scaled(b, alpha), both("sub"))
pointwise(lambda a, b, alpha=1: b - _scaled(a, alpha), both("rsub"))
pointwise(p.mul, both("mul"))
pointwise(_divide, both("div") + " div.Tensor_mode div.Scalar_mode true_divide.Tensor")
pointwise(floor_divide, "floor_divide floor_divide.Scalar")
pointwise(lambda a, b: a % checked_divisor(b), both("remainder") + " remainder.Scalar_Tensor")
pointwise(lambda a, b: p.rem(a, checked_divisor(b)), both("fmod"))
pointwise(_round, "round round.decimals")
pointwise(p.maximum, "maximum max.other clamp_min clamp_min.Tensor")
pointwise(p.minimum, "minimum min.other clamp_max clamp_max.Tensor")
pointwise(_ignoring_nan(p.maximum), "fmax")
pointwise(_ignoring_nan(p.minimum), "fmin")
pointwise(lambda x, min=None, max=None: p.clamp(x, min, max), "clamp clamp.Tensor clip clip.Tensor")
pointwise(p.atan2, "atan2")
pointwise(_hypot, "hypot")
pointwise(copysign, both("copysign"))
pointwise(lambda x, exponent: x * p.power(2, exponent), "ldexp.Tensor")
pointwise(p.bit_and, both("bitwise_and", "__and__") + " bitwise_and.Scalar_Tensor")
pointwise(p.bit_or, both("bitwise_or", "__or__") + " bitwise_or.Scalar_Tensor")
pointwise(p.bit_xor, both("bitwise_xor", "__xor__") + " bitwise_xor.Scalar_Tensor")
pointwise(p.shift_left, both("__lshift__") + " bitwise_left_shift.Tensor bitwise_left_shift.Tensor_Scalar")
pointwise(p.shift_right, both("__rshift__") + " bitwise_right_shift.Tensor bitwise_right_shift.Tensor_Scalar")
define(p.bit_not, "bitwise_not")
define(_nextafter, "nextafter", exact=True)
define(signbit, "signbit")
define(isnan, "isnan")
define(lambda x: isinf(x) if x.dtype.kind == "f" else p.full(x.shape, False, bool), "isinf")
define(lambda x: ~p.cast(x, bool), "logical_not")
define(lambda a, b: p.cast(a, bool) & p.cast(b, bool), "logical_and")
define(lambda a, b: p.cast(a, bool) | p.cast(b, bool), "logical_or")
define(lambda a, b: p.cast(a, bool) ^ p.cast(b, bool), "logical_xor")


def _comparison(function: Callable[[Value, Value], Value], name: str) -> None:
    """16-bit floats are compared as they would be stored."""

    def compare(a: Any, b: Any) -> Value:
        if any(isinstance(x, complex) or (isinstance(x, Value) and x.dtype.kind == "c") for x in (a, b)):
            raise ModelError("complex numbers are not supported")
        dtype = common_type(a, b)
        values = [x if isinstance(x, Value) else p.constant(x) for x in (a, b)]
        return function(*[convert(convert(x, dtype), FLOAT32) if is_half(dtype) else convert(x, dtype) for x in values])

    define(compare, both(name), exact=True, sizes=False)


_comparison(p.equal, "eq")
_comparison(p.not_equal, "ne")
_comparison(p.less, "lt")
_comparison(p.less_equal, "le")
_comparison(lambda a, b: p.less(b, a), "gt")
_comparison(lambda a, b: p.less_equal(b, a), "ge")


@operator("where.self where.ScalarSelf where.ScalarOther where.Scalar", sizes=False)
def where(condition: Value, a: Any, b: Any, *, dtype: np.dtype) -> Value:
    return p.where(p.cast(condition, bool), operand(a, dtype), operand(b, dtype))


@operator(both("masked_fill"), sizes=False)
def masked_fill(x: Value, mask: Value, value: Any) -> Value:
    return p.where(mask, operand(value, x.dtype), x)


@operator("frexp.Tensor", exact=True)
def frexp(x: Value) -> list[Value]:
    x = widen(x)
    info = np.finfo(x.dtype)
    tiny = abs(x) < float(info.tiny)
    bits = p.bitcast(p.where(tiny, x * 2.0**info.nmant, x), f"i{x.dtype.itemsize}")
    field = (bits >> info.nmant) & (2**info.nexp - 1)
    exponent = field - (info.maxexp - 2)
    fraction = p.bitcast(bits - (exponent << info.nmant), x.dtype)
    special = p.equal(x, 0) | ~(abs(x) < math.inf)
    return [p.where(special, x, fraction), p.where(special, 0, p.where(tiny, exponent - info.nmant, exponent))]


@operator("_to_copy to.dtype to.dtype_layout to.device to.other type_as prims.convert_element_type.default", exact=True)
def to(x: Value, *storage: Any, node: Node, copy: bool = False) -> Value:
    """A conversion that the program asks for always rounds."""
    dtype = node.output.dtype
    if dtype == np.complex64 and x.dtype.kind != "c":
        return join_complex(convert(x, FLOAT32), p.full(x.shape, 0, FLOAT32))
    if x.dtype != dtype and "c" in (x.dtype.kind, dtype.kind):
        raise ModelError("complex numbers are not supported")
    return convert(x, dtype) if is_half(dtype) else operand(widen(x) if x.dtype != dtype else x, dtype)
