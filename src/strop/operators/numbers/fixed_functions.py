"""Elementary functions in fixed point, with the same bits as gemmlowp's, on int32 lanes.

Qm.n names a number with m integer bits and n fraction bits. `width` is m + n: 31, or 15 for 16-bit arithmetic.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from strop.ir import Value
from strop.operators import primitives as p
from strop.operators.numbers.fixed_point import divide_by_power, high_mul

INT32_MAX = 2**31 - 1


def multiply(a: Value, b: Any, width: int = 31) -> Value:
    """The rounded product, whose integer bits are the sum of the operands'."""
    return high_mul(a, b) if width == 31 else (a * b + 2 ** (width - 1)) >> width


def multiply_by_power(x: Value, exponent: int, width: int = 31) -> Value:
    """`x * 2**exponent`: saturating to the left, rounding to the right."""
    if exponent <= 0:
        return divide_by_power(x, -exponent)
    limit = (2**width - 1) >> exponent
    return p.where(x > limit, 2**width - 1, p.maximum(x, -limit - 1) << exponent)


def exp_negative(x: Value, integer_bits: int, width: int = 31) -> Value:
    """exp(x) with no integer bits, for x <= 0: a series on the last quarter, times a constant for each higher bit."""
    point, one = width - integer_bits, 2**width - 1
    quarter = 1 << (point - 2)
    rest = (x & (quarter - 1)) - quarter
    t = multiply_by_power(rest, integer_bits, width) + _fixed(1 / 8, width)
    square = multiply(t, t, width)
    high = divide_by_power(multiply(square, square, width), 2) + multiply(square, t, width)
    series = t + divide_by_power(multiply(high, _fixed(1 / 3, width), width) + square, 1)
    centre = _fixed(math.exp(-1 / 8), width)
    result = p.minimum(multiply(series, centre, width), one - centre) + centre
    for bit in range(-2, min(integer_bits, 5)):
        present = p.not_equal((rest - x) & (1 << (point + bit)), 0)
        result = p.where(present, multiply(result, _fixed(math.exp(-(2.0**bit)), width), width), result)
    if integer_bits > 5:
        result = p.where(x < -(32 << point), 0, result)
    return p.where(p.equal(x, 0), one, result)


def logistic(x: Value, integer_bits: int, width: int = 31) -> Value:
    upper = multiply_by_power(_twice_reciprocal(exp_negative(-abs(x), integer_bits, width), width), 1, width)
    return p.where(x > 0, upper, p.where(x < 0, 2**width - 1 - upper, 2 ** (width - 1)))


def tanh(x: Value, integer_bits: int, width: int = 31) -> Value:
    twice = _twice_reciprocal(exp_negative(-abs(x), integer_bits + 1, width), width)
    upper = multiply_by_power(twice - _fixed(1, width - 2), 2, width)
    return p.where(x > 0, upper, p.where(x < 0, -upper, 0))


def reciprocal(x: Value) -> tuple[Value, Value]:
    """For a positive integer, Q0.31 `r` and a right shift such that `1 / x = r / 2**shift`."""
    zeros = p.leading_zeros(x)
    return multiply_by_power(_twice_reciprocal((x << zeros) & INT32_MAX), 1), 31 - zeros


def inverse_sqrt(x: Value) -> tuple[Value, Value]:
    """For a non-negative integer, Q0.31 `r` and a right shift such that `1 / sqrt(x) = r / 2**shift`."""
    pairs = ((p.leading_zeros(x) - 1) >> 1) - 1  # -1 for the largest inputs, which shift right
    half = divide_by_power(p.where(pairs < 0, x >> 2, x << 2 * pairs) >> 1, 1)
    root = p.constant(_fixed(1, 28), np.int32)
    for _ in range(5):
        cube = multiply_by_power(high_mul(high_mul(root, root), root), 6)
        root = multiply_by_power(high_mul(root, _fixed(1.5, 28)) - high_mul(half, cube), 3)
    multiplier = high_mul(root, _fixed(math.sqrt(0.5))) << p.maximum(pairs - 11, 0)
    return p.where(x <= 1, INT32_MAX, multiplier), p.where(x <= 1, 0, p.maximum(11 - pairs, 0))


def log(x: Value, integer_bits: int) -> Value:
    """ln(x) in Q5.26, for x >= 1: whole half-octaves, and a rational function of the rest."""
    root_half, fourth_root = _fixed(math.sqrt(0.5)), 2**0.25
    zeros, lower_zeros = p.leading_zeros(x), p.leading_zeros(high_mul(x, root_half)) - 1
    rest = multiply_by_power(high_mul(x << (zeros - 1), root_half), 1)
    rest = p.where(lower_zeros < zeros, p.minimum(rest, x << lower_zeros), rest)
    quarters = p.maximum(4 * (integer_bits - zeros) + 1, 4 * (integer_bits - lower_zeros) - 1)
    offset = rest - _fixed(1 / fourth_root)
    mean, q = ((offset + 1) >> 1) + _fixed(1 / fourth_root), 2 * offset
    square = high_mul(q, q)
    numerator = high_mul(q, rest) + high_mul(high_mul(q, square), _fixed(11 / 240 * fourth_root))
    inner = _fixed(2 / fourth_root - fourth_root) + q + high_mul(square, _fixed(fourth_root / 20))
    inverse = multiply_by_power(_twice_reciprocal(high_mul(mean, inner) + high_mul(q, _fixed(fourth_root / 4))), 1)
    whole = high_mul(quarters << 23, _fixed(math.log(2)))
    return multiply_by_power(whole + high_mul(divide_by_power(numerator, 6), inverse), 1)


def interpolate(table: Value, index: Value, x: Value, bits: int) -> Value:
    """The line from `table[index]` to the next entry, at the fraction in the low `bits` of `x`, with `bits` more."""
    return p.take(table << bits, index) + p.take(table[1:] - table[:-1], index) * (x & 2**bits - 1)


def _twice_reciprocal(x: Value, width: int = 31) -> Value:
    """2 / (1 + x) with two integer bits, for `x` in [0, 1), by three Newton steps."""
    half, point = (x >> 1) + 2 ** (width - 1), width - 2
    result = multiply(half, _fixed(-32 / 17, point), width) + _fixed(48 / 17, point)
    for _ in range(3):
        error = _fixed(1, point) - multiply(half, result, width)
        result = result + multiply_by_power(multiply(result, error, width), 2, width)
    return result


def _fixed(real: float, fraction_bits: int = 31) -> int:
    return round(real * 2**fraction_bits)
