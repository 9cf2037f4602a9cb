"""Maths, activations, comparisons and conversions, element by element. Operands broadcast as in NumPy."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from strop.ir import Quantization, Value
from strop.operators import overloads
from strop.operators import primitives as p
from strop.operators.layers import activations
from strop.operators.numbers import quantized
from strop.operators.numbers.promotion import real
from strop.operators.tensors import shapes
from strop.operators.tensors.indexing import checked_divisor
from strop.ops.meaning import Style
from strop.ops.tensors import ANY, BITS, FLOAT, NUMBER, Mask, Tensor
from strop.ops.wrapper import Public, operator

Function = Callable[..., Value]


def _unary(
    name: str, function: Function, doc: str, kinds: str = FLOAT, style: Style = "computes"
) -> Public[[Any], Any]:
    def body(x: Tensor) -> Tensor:
        return function(x)

    return operator(kinds, style, True, name, doc)(body)


def _binary(name: str, function: Function, doc: str, kinds: str = NUMBER) -> Public[[Any, Any], Any]:
    def body(a: Tensor, b: Tensor) -> Tensor:
        return function(a, b)

    return operator(kinds, "computes", True, name, doc)(body)


def _test(name: str, function: Function, doc: str) -> Public[[Any, Any], Any]:
    def body(a: Tensor, b: Tensor) -> Mask:
        return function(a, b)

    return operator(ANY, "computes", True, name, doc)(body)


def _dividing(function: Function) -> Function:
    return lambda a, b: function(a, checked_divisor(b))


def _on_truths(function: Function) -> Function:
    return lambda *operands: function(*[p.cast(x, bool) for x in operands])


abs = _unary("abs", p.absolute, "The absolute value.", NUMBER)
acos = _unary("acos", p.acos, "The inverse cosine.")
acosh = _unary("acosh", p.acosh, "The inverse hyperbolic cosine.")
asin = _unary("asin", p.asin, "The inverse sine.")
asinh = _unary("asinh", p.asinh, "The inverse hyperbolic sine.")
atan = _unary("atan", p.atan, "The inverse tangent.")
atanh = _unary("atanh", p.atanh, "The inverse hyperbolic tangent.")
ceil = _unary("ceil", p.ceil, "Rounded up.")
cos = _unary("cos", p.cos, "The cosine.")
cosh = _unary("cosh", p.cosh, "The hyperbolic cosine.")
erf = _unary("erf", p.erf, "The error function.")
exp = _unary("exp", p.exp, "`e ** x`.")
expm1 = _unary("expm1", p.expm1, "`exp(x) - 1`, accurate near 0.")
floor = _unary("floor", p.floor, "Rounded down.")
log = _unary("log", p.log, "The natural logarithm.")
log1p = _unary("log1p", p.log1p, "`log(1 + x)`, accurate near 0.")
negative = _unary("negative", p.neg, "`-x`.", NUMBER)
round = _unary("round", p.round_half_away, "The nearest integer; halves go away from zero.")
rsqrt = _unary("rsqrt", activations.rsqrt, "`1 / sqrt(x)`.")
sign = _unary("sign", activations.sign, "-1, 0 or 1; NaN stays NaN.", NUMBER)
sin = _unary("sin", p.sin, "The sine.")
sinh = _unary("sinh", p.sinh, "The hyperbolic sine.")
sqrt = _unary("sqrt", p.sqrt, "The square root.")
square = _unary("square", lambda x: x * x, "`x * x`.", NUMBER)
tan = _unary("tan", p.tan, "The tangent.")
tanh = _unary("tanh", p.tanh, "The hyperbolic tangent.")
trunc = _unary("trunc", p.trunc, "Rounded towards zero.")

elu = _unary("elu", activations.elu, "`x` where it is positive, else `exp(x) - 1`.")
gelu = _unary("gelu", activations.gelu, "`x * (1 + erf(x / sqrt(2))) / 2`.")
hard_sigmoid = _unary("hard_sigmoid", activations.hard_sigmoid, "`0.2 * x + 0.5`, clamped to [0, 1].")
hard_swish = _unary("hard_swish", activations.hard_swish, "`x * relu6(x + 3) / 6`.")
relu = _unary("relu", activations.relu, "`max(x, 0)`.", NUMBER, "bounded")
relu1 = _unary("relu1", lambda x: p.clamp(x, 0, 1), "`x` clamped to [0, 1].", NUMBER, "bounded")
relu6 = _unary("relu6", lambda x: p.clamp(x, 0, 6), "`x` clamped to [0, 6].", NUMBER, "bounded")
sigmoid = _unary("sigmoid", p.sigmoid, "`1 / (1 + exp(-x))`.")
softplus = _unary("softplus", activations.softplus, "`log(1 + exp(x))`.")
softsign = _unary("softsign", activations.softsign, "`x / (1 + abs(x))`.")

add = _binary("add", p.add, "`a + b`.")
sub = _binary("sub", p.sub, "`a - b`.")
mul = _binary("mul", p.mul, "`a * b`.")
div = _binary("div", _dividing(p.div), "`a / b`. Integers truncate, and may not be divided by zero.")
floor_divide = _binary("floor_divide", _dividing(overloads.floor_divide), "`floor(a / b)`.")
floor_mod = _binary("floor_mod", _dividing(overloads.floor_mod), "The remainder with the sign of `b`.")
mod = _binary("mod", _dividing(p.rem), "The remainder with the sign of `a`, as C's `fmod`.")
maximum = _binary("maximum", p.maximum, "The larger; NaN if either is.")
minimum = _binary("minimum", p.minimum, "The smaller; NaN if either is.")
power = _binary("power", overloads.power, "`a ** b`.")

equal = _test("equal", p.equal, "`a == b`.")
not_equal = _test("not_equal", p.not_equal, "`a != b`.")
less = _test("less", p.less, "`a < b`.")
less_equal = _test("less_equal", p.less_equal, "`a <= b`.")
greater = _test("greater", lambda a, b: b < a, "`a > b`.")
greater_equal = _test("greater_equal", lambda a, b: b <= a, "`a >= b`.")

logical_and = _test("logical_and", _on_truths(p.bit_and), "Whether both are nonzero.")
logical_or = _test("logical_or", _on_truths(p.bit_or), "Whether either is nonzero.")
logical_xor = _test("logical_xor", _on_truths(p.bit_xor), "Whether exactly one is nonzero.")
and_ = _binary("and_", p.bit_and, "Bitwise `a & b`.", BITS)
or_ = _binary("or_", p.bit_or, "Bitwise `a | b`.", BITS)
xor = _binary("xor", p.bit_xor, "Bitwise `a ^ b`.", BITS)
not_ = _unary("not_", p.bit_not, "Bitwise `~x`.", BITS)


@operator(ANY, elementwise=True)
def logical_not(x: Tensor) -> Mask:
    """Whether `x` is zero."""
    return ~p.cast(x, bool)


@operator(elementwise=True)
def isnan_bool(x: Tensor) -> Mask:
    """Whether `x` is NaN."""
    return activations.isnan(x)


@operator(ANY, "moves", elementwise=True)
def where(condition: Mask, a: Tensor, b: Tensor) -> Tensor:
    """`a` where `condition` is true, else `b`."""
    return p.where(p.cast(condition, bool), a, b)


@operator(ANY, "moves", elementwise=True)
def select(condition: Mask, a: Tensor, b: Tensor) -> Tensor:
    """The same as `where`."""
    return p.where(p.cast(condition, bool), a, b)


@operator(NUMBER, "bounded", elementwise=True)
def clip(x: Tensor, low: float | None = None, high: float | None = None) -> Tensor:
    """`x` clamped to [low, high]; `None` leaves that side open."""
    return p.clamp(x, low, high)


@operator(NUMBER, "bounded", elementwise=True)
def relun(x: Tensor, n: float) -> Tensor:
    """`x` clamped to [0, n]."""
    return p.clamp(x, 0, n)


@operator(NUMBER, "bounded", elementwise=True)
def threshold_relu(x: Tensor, n: float = 1.0) -> Tensor:
    """`x` where it is above `n`, else 0."""
    return activations.threshold_relu(x, n)


@operator(elementwise=True)
def leaky_relu(x: Tensor, alpha: float = 0.01) -> Tensor:
    """`x` where it is positive, else `alpha * x`."""
    return activations.leaky_relu(x, alpha)


@operator()
def prelu(x: Tensor, slope: Tensor, axis: int = 1) -> Tensor:
    """`x` where it is positive, else `slope * x`. A vector of slopes lies along `axis`; other shapes broadcast."""
    return activations.leaky_relu(x, shapes.along(slope, axis, x.rank) if slope.rank == 1 < x.rank else slope)


@operator(elementwise=True)
def softrelu(x: Tensor, n: float = 40.0) -> Tensor:
    """`log(1 + exp(x))`, with `x` first clamped to [-n, n]."""
    return activations.softplus(p.clamp(x, -n, n))


@operator(ANY, "raw", elementwise=True)
def cast(x: Tensor, dtype: DTypeLike) -> Tensor:
    """As C converts: a float to an integer truncates (and saturates), and nonzero is true."""
    return p.cast(real(x), dtype)


@operator(NUMBER, "raw")
def data_convert(x: Tensor, dtype: DTypeLike, quantization: Quantization | None = None) -> Tensor:
    """The same real values in another type and quantisation: rounded to nearest-even, and saturated."""
    x = real(x)
    if quantization is not None:
        return quantized.quantize(x, quantization, dtype)
    if np.dtype(dtype).kind not in "iu" or x.dtype == bool:
        return p.cast(x, dtype)
    return p.cast(p.round_even(x), dtype) if x.dtype.kind == "f" else quantized.saturate(x, dtype)


def quantize(x: Tensor, quantization: Quantization, dtype: DTypeLike = np.int8) -> Tensor:
    """`x` stored as integers. An array gives a `QuantizedArray`."""
    return data_convert(x, dtype, quantization)


def dequantize(x: Tensor, dtype: DTypeLike = np.float32) -> Tensor:
    """The real values of a quantised tensor."""
    return data_convert(x, dtype)
