"""Arithmetic, comparisons, logic and casts."""

from __future__ import annotations

from collections.abc import Callable
from functools import reduce
from typing import Any

import numpy as np

from strop.errors import ModelError
from strop.formats.onnx.operators.define import choice, define, exact_operator, operator
from strop.formats.onnx.tensors import dtype_of
from strop.ir import Value
from strop.operators import primitives as p
from strop.operators.classical import objects
from strop.operators.layers import activations
from strop.operators.numbers import narrow_types
from strop.operators.numbers.halves import unrounded
from strop.operators.tensors import reductions
from strop.operators.tensors.indexing import checked_divisor

UNARY: dict[str, Callable[[Value], Value]] = {
    "Abs": p.absolute,
    "Acos": p.acos,
    "Acosh": p.acosh,
    "Asin": p.asin,
    "Asinh": p.asinh,
    "Atan": p.atan,
    "Atanh": p.atanh,
    "BitwiseNot": p.bit_not,
    "Ceil": p.ceil,
    "Cos": p.cos,
    "Cosh": p.cosh,
    "Erf": p.erf,
    "Exp": p.exp,
    "Expm1": p.expm1,
    "Floor": p.floor,
    "HardSwish": activations.hard_swish,
    "Log1p": p.log1p,
    "Mish": lambda x: x * p.tanh(activations.softplus(x)),
    "Neg": p.neg,
    "Not": p.bit_not,
    "Reciprocal": lambda x: 1 / x,
    "Relu": activations.relu,
    "Round": p.round_even,
    "Sigmoid": p.sigmoid,
    "Sign": activations.sign,
    "Sin": p.sin,
    "Sinh": p.sinh,
    "Softplus": activations.softplus,
    "Softsign": activations.softsign,
    "Sqrt": p.sqrt,
    "Tan": p.tan,
    "Tanh": p.tanh,
}
BINARY: dict[str, Callable[[Value, Value], Value]] = {
    "Add": p.add,
    "And": p.bit_and,
    "BitwiseAnd": p.bit_and,
    "BitwiseOr": p.bit_or,
    "BitwiseXor": p.bit_xor,
    "Div": lambda a, b: p.div(a, checked_divisor(b)),
    "Equal": lambda a, b: objects.pairwise(np.equal, a, b, bool) if a.dtype.hasobject else p.equal(a, b),
    "Greater": lambda a, b: a > b,
    "GreaterOrEqual": lambda a, b: a >= b,
    "Less": p.less,
    "LessOrEqual": p.less_equal,
    "Mul": p.mul,
    "Or": p.bit_or,
    "PRelu": activations.leaky_relu,
    "Sub": p.sub,
    "Xor": p.bit_xor,
}
for name, function in (UNARY | BINARY).items():
    define(function, name)
define(lambda *operands: reduce(p.maximum, operands), "Max")
define(lambda *operands: reduce(p.minimum, operands), "Min")
define(lambda *operands: reduce(p.add, operands), "Sum")


@operator
def Log(x: Value) -> Value:
    """The log of a sum of exponentials, as exporters spell log-softmax, takes the form that loses no digits."""
    total = _before_float_casts(x).producer
    if total and total.op == "reduce" and total.attrs["kind"] == "sum":
        powers = _before_float_casts(total.inputs[0]).producer
        if powers and powers.op == "exp":
            return p.cast(reductions.logsumexp(powers.inputs[0], total.attrs["axes"]), x.dtype)
    return p.log(x)


def _before_float_casts(x: Value) -> Value:
    while x.producer and x.op == "cast" and _is_float(x.producer.inputs[0]):
        x = x.producer.inputs[0]
    return x


@operator
def Mean(*operands: Value) -> Value:
    return reduce(p.add, operands) / len(operands)


@operator
def Mod(a: Value, b: Value, *, fmod: int = 0) -> Value:
    b = checked_divisor(b)
    if fmod or not _is_float(a):
        return p.rem(a, b) if fmod else a % b
    return p.where(p.equal(p.rem(a, b), 0), p.where(b < 0, p.constant(-0.0, a.dtype), 0), a % b)


def _is_float(x: Value) -> bool:
    return x.dtype.kind == "f"


@operator
def Pow(base: Value, exponent: Value) -> Value:
    dtype = np.dtype(np.float64) if _is_float(exponent) and not _is_float(base) else base.dtype
    return p.cast(p.cast(base, dtype) ** p.cast(exponent, dtype), base.dtype)


@operator
def BitShift(x: Value, count: Value, *, direction: str) -> Value:
    return choice("direction", direction, {"LEFT": p.shift_left, "RIGHT": p.shift_right})(x, count)


@operator
def Clip(x: Value, min: Any = None, max: Any = None) -> Value:
    return p.clamp(x, *[p.reshape(bound, ()) if isinstance(bound, Value) else bound for bound in (min, max)])


@exact_operator
def Where(condition: Value, a: Value, b: Value) -> Value:
    return p.where(condition, a, b)


@exact_operator
def IsNaN(x: Value) -> Value:
    return activations.isnan(narrow_types.widen(x))


@exact_operator
def IsInf(x: Value, *, detect_negative: int = 1, detect_positive: int = 1) -> Value:
    x = narrow_types.widen(x)
    return p.equal(x, -np.inf) & bool(detect_negative) | p.equal(x, np.inf) & bool(detect_positive)


@exact_operator
def Cast(x: Value, *, to: int, **rounding: Any) -> Value:
    return _cast(x, dtype_of(to), **rounding)


@exact_operator
def CastLike(x: Value, like: Value, **rounding: Any) -> Value:
    return _cast(x, like.dtype, **rounding)


def _cast(x: Value, dtype: np.dtype, saturate: int = 1, round_mode: Any = "up") -> Value:
    if x.dtype.hasobject or dtype.hasobject:
        return objects.cast(x, dtype)
    return narrow_types.convert(unrounded(x), dtype, bool(saturate), round_mode)


@exact_operator
def BitCast(x: Value, *, to: int) -> Value:
    if narrow_types.bit_width(x.dtype) != narrow_types.bit_width(dtype := dtype_of(to)):
        raise ModelError(f"{x.dtype.name} and {dtype.name} differ in width")
    bits = p.cast(x, np.uint8) if x.dtype == bool else x
    return p.cast(p.bitcast(bits, np.uint8), bool) if dtype == bool else p.bitcast(bits, dtype)
