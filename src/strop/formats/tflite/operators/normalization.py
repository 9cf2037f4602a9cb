"""Softmax and the normalisations, along the last axis."""

from __future__ import annotations

import numpy as np

from strop.formats.tflite.operators import tables
from strop.formats.tflite.operators.layers import activate, fused, refuse_fused
from strop.formats.tflite.operators.registry import FLOATS, QUANTIZED, typed
from strop.formats.tflite.operators.scaling import scale_of, steps_of, zero_of
from strop.ir import Node, Value
from strop.ir.dims import bounds
from strop.operators import primitives as p
from strop.operators.layers import normalization
from strop.operators.numbers import fixed_functions
from strop.operators.numbers.fixed_functions import INT32_MAX
from strop.operators.numbers.fixed_point import (
    divide_by_power,
    high_mul,
    input_radius,
    quantize_multiplier,
    rescale,
    scale_twice,
)
from strop.operators.numbers.quantized import requantize_float, saturate
from strop.operators.tape import rounding

SUM_BITS = 12  # integer bits of a sum of exponentials


@typed("SOFTMAX", FLOATS, QUANTIZED)
def softmax(node: Node, x: Value) -> Value:
    """Softmax along the last axis.

    For the reference kernels, results span [0, 1) with the whole of their type, whatever their scale says.
    """
    beta, dtype = node.attrs["beta"], node.output.dtype
    if x.dtype.kind == "f":
        return normalization.softmax(x, beta=beta)
    if x.dtype == np.int16:
        return _softmax16(x, beta)
    powers, gaps = _exponentials(x, beta)[1], _below_peak(x)
    terms = p.take(_summable(powers), gaps)
    total, lowest = _sum(terms), np.iinfo(dtype).min
    scale = scale_of(node.output)
    zero = 0 if dtype == np.uint8 else zero_of(node.output)  # as in LiteRT's default kernel
    if rounding() == "fast" and (dtype.itemsize == 1 or (scale, zero) != (2**-16, lowest)):
        return requantize_float(terms, 1 / scale / p.cast(total, np.float32), zero, dtype)
    inverse, shift = fixed_functions.reciprocal(total)
    steps = divide_by_power(high_mul(p.take(powers, gaps), inverse), shift + SUM_BITS - 8 * dtype.itemsize)
    return saturate(steps + lowest, dtype)


@typed("LOG_SOFTMAX", FLOATS, "int8 uint8")
def log_softmax(node: Node, x: Value) -> Value:
    """Log-softmax along the last axis. Quantised results span (-16, 0]."""
    if x.dtype.kind == "f":
        return normalization.log_softmax(x)
    (exponents, powers), gaps = _exponentials(x, 1), _below_peak(x)
    total = fixed_functions.log(_sum(p.take(_summable(powers), gaps)), SUM_BITS)
    return saturate(divide_by_power(p.take(exponents, gaps) - total, 22) + np.iinfo(x.dtype).max, x.dtype)


def _below_peak(x: Value) -> Value:
    """How many steps each element is under the largest of its row, in an unsigned type of the same width."""
    return p.bitcast(p.reduce(x, "max", [-1]) - x, f"u{x.dtype.itemsize}")


def _exponentials(x: Value, beta: float) -> tuple[Value, Value]:
    """Tables by `_below_peak`: the exponent in Q5.26, at least -17, and its exponential in Q0.31."""
    gaps, (multiplier, shift) = p.iota(256), quantize_multiplier(min(beta * float(scale_of(x)) * 2**26, INT32_MAX))
    exponents, counts = scale_twice(-gaps, multiplier, shift), gaps <= input_radius(5, int(shift))
    powers = p.where(counts, fixed_functions.exp_negative(exponents, 5), 0)
    return p.where(counts, p.maximum(exponents, -17 << 26), -17 << 26), powers


def _summable(powers: Value) -> Value:
    return p.mul_shift(powers, 1, SUM_BITS)


def _sum(terms: Value, most: int = 2**SUM_BITS) -> Value:
    """The int32 sum of each row, saturating if the row has `most` terms or more."""
    if bounds(terms.shape[-1])[1] < most:
        return p.reduce(terms, "sum", [-1])
    return saturate(p.reduce(p.cast(terms, np.int64), "sum", [-1]), np.int32)


def _softmax16(x: Value, beta: float) -> Value:
    """The int16 softmax, through two interpolated tables: exp over [-10, 0], and 1 / (1 + x) over [0, 1]."""
    real = np.float32 if rounding() == "micro" else np.float64
    exp = tables.segment_table(p.exp, real(10 / 65535), 32767, real(2 / 65535))
    inverse = tables.segment_table(lambda x: 1 / (1 + x), real(1 / 65535), -32768, real(2 / 65535))
    exponents = rescale(-p.cast(_below_peak(x), np.int32), float(scale_of(x)) * beta / (10 / 65535))
    powers = tables.interpolate(exp, p.clamp(exponents + 32767, -32768, 32767))
    total = _sum(powers, 2**16)
    zeros = p.leading_zeros(total)
    mantissa = p.mul_shift(total << zeros - 1, 1, 14)
    share = tables.interpolate(inverse, p.minimum(mantissa - 3 * 2**15, 32767))
    return saturate(p.mul_shift(powers, share, 31 - zeros), np.int16, 0)


@typed("L2_NORMALIZATION", FLOATS, "int8 uint8")
def l2_normalization(node: Node, x: Value) -> Value:
    """Scale each row to unit length. Quantised results span [-1, 1)."""
    if x.dtype.kind == "f":
        return activate(normalization.l2_norm(x, floor=1e-6), fused(node))
    refuse_fused(node)
    steps, zero = steps_of(x), 128 if x.dtype == np.uint8 else 0
    total = p.reduce(steps * steps, "sum", [-1])
    if rounding() == "fast":
        return requantize_float(steps, 128 / p.sqrt(p.cast(p.maximum(total, 1), np.float32)), zero, x.dtype)
    multiplier, right = fixed_functions.inverse_sqrt(total)
    left = 7 if zero else p.maximum(7 - right, 0)  # the int8 kernel cancels the two shifts
    return saturate(divide_by_power(high_mul(steps << left, multiplier), right + left - 7) + zero, x.dtype)


@typed("LOCAL_RESPONSE_NORMALIZATION", FLOATS)
def local_response_normalization(node: Node, x: Value) -> Value:
    attrs = node.attrs
    radius = min(attrs["radius"], int(x.shape[-1]))
    return normalization.lrn(x, 2 * radius + 1, attrs["bias"], attrs["alpha"], attrs["beta"])
