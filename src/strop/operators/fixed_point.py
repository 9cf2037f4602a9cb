"""Fixed-point arithmetic on int32 lanes: scaling by a quantised multiplier, and gemmlowp's elementary functions.

Qm.n names an int32 with m integer bits and n = 31 - m fraction bits. A scale is `multiplier * 2**(shift - 31)`, where
the multiplier is Q0.31. Multipliers and shifts are numbers or arrays that broadcast against the value.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from strop.ir import Value
from strop.operators import primitives as p

INT32_MAX = 2**31 - 1


def round_half_away(x: ArrayLike) -> np.ndarray:
    """C's `round`, in float64."""
    wide = np.asarray(x, np.float64)
    whole = np.trunc(wide)
    return whole + np.trunc(2 * (wide - whole))


def quantize_multiplier(scale: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
    """The int32 multiplier and shift nearest to each scale. A scale below 2**-32 becomes zero."""
    fraction, shift = np.frexp(np.asarray(scale, np.float64))
    multiplier = round_half_away(fraction * 2**31)
    carry = multiplier == 2**31
    multiplier, shift = np.where(carry, 2**30, multiplier), shift + carry
    return np.where(shift < -31, 0, multiplier).astype(np.int32), np.where(shift < -31, 0, shift).astype(np.int32)


def scale_once(x: Value, multiplier: Any, shift: Any) -> Value:
    """`x` scaled and rounded once, with ties going up."""
    return p.mul_shift(x, _lanes(multiplier), _lanes(31 - np.asarray(shift)))


def scale_twice(x: Value, multiplier: Any, shift: Any) -> Value:
    """`x` scaled as gemmlowp does: the high product rounds ties up, and then the right shift rounds them outwards."""
    left, right = np.maximum(shift, 0), np.maximum(np.negative(shift), 0)
    return divide_by_power(high_mul(x << _lanes(left) if left.any() else x, multiplier), right)


def rescale(x: Value, scale: ArrayLike) -> Value:
    """`scale_twice` by a real number."""
    return scale_twice(x, *quantize_multiplier(scale))


def rescale_wide(x: Value, scale: ArrayLike) -> Value:
    """An int64 of up to 48 bits times a real number cut to 16 bits, rounded once, as int32."""
    multiplier, shift = (part.astype(np.int64) for part in quantize_multiplier(scale))
    short = np.minimum((multiplier + 2**15) >> 16, 2**15 - 1)
    right = np.maximum(15 - shift, 1)
    return p.cast((x * short + (1 << (right - 1))) >> right, np.int32)


def high_mul(a: Value, b: Any) -> Value:
    """The product of two fixed-point numbers, whose integer bits add up. They must not both be -2**31."""
    return p.mul_shift(a, _lanes(b), 31)


def divide_by_power(x: Value, exponent: Any) -> Value:
    """`x / 2**exponent`, with ties going away from zero. `x` lies strictly between the ends of int32."""
    if isinstance(exponent, Value):
        rounds: Any = p.minimum(exponent, 1)
    else:
        exponent = np.asarray(exponent, np.int32)
        rounds = np.minimum(exponent, 1)
        if not rounds.any():
            return x
        if rounds.all():
            return (((x + (x >> 31)) >> _lanes(exponent - 1)) + 1) >> 1
    # Shifting in two steps keeps the rounding constant from overflowing.
    return (((x + ((x >> 31) & -rounds)) >> (exponent - rounds)) + rounds) >> rounds


def multiply_by_power(x: Value, exponent: int) -> Value:
    """`x * 2**exponent`: saturating to the left, rounding to the right."""
    if exponent <= 0:
        return divide_by_power(x, -exponent)
    limit = INT32_MAX >> exponent
    return p.where(x > limit, INT32_MAX, p.maximum(x, -limit - 1) << exponent)


def exp_negative(x: Value, integer_bits: int) -> Value:
    """exp(x) in Q0.31, for x <= 0: a series on the last quarter, times a constant for each higher bit."""
    point = 31 - integer_bits
    quarter = 1 << (point - 2)
    rest = (x & (quarter - 1)) - quarter
    t = multiply_by_power(rest, integer_bits) + _fixed(1 / 8)
    t2 = high_mul(t, t)
    cubic = divide_by_power(high_mul(t2, t2), 2) + high_mul(t2, t)
    series = t + divide_by_power(high_mul(cubic, _fixed(1 / 3)) + t2, 1)
    result = high_mul(series, _fixed(math.exp(-1 / 8))) + _fixed(math.exp(-1 / 8))
    for bit in range(-2, min(integer_bits, 5)):
        present = p.not_equal((rest - x) & (1 << (point + bit)), 0)
        result = p.where(present, high_mul(result, _fixed(math.exp(-(2.0**bit)))), result)
    if integer_bits > 5:
        result = p.where(x < -(32 << point), 0, result)
    return p.where(p.equal(x, 0), INT32_MAX, result)


def reciprocal(x: Value) -> tuple[Value, Value]:
    """For a positive integer, Q0.31 `r` and `zeros` such that `1 / x = r * 2**(zeros - 31)`."""
    zeros = p.leading_zeros(x)
    return multiply_by_power(_twice_reciprocal((x << zeros) & INT32_MAX), 1), zeros


def inverse_sqrt(x: Value) -> tuple[Value, Value]:
    """A multiplier and a right shift that scale by `1 / sqrt(x)`, for a non-negative integer."""
    pairs = ((p.leading_zeros(x) - 1) >> 1) - 1  # negative for the largest inputs, which shift right
    normal = p.where(pairs < 0, x >> 2, x << 2 * pairs)
    half = divide_by_power(normal >> 1, 1)
    root = p.constant(_fixed(1, 3), np.int32)
    for _ in range(5):
        cube = multiply_by_power(high_mul(high_mul(root, root), root), 6)
        root = multiply_by_power(high_mul(root, _fixed(1.5, 3)) - high_mul(half, cube), 3)
    multiplier = high_mul(root, _fixed(math.sqrt(0.5))) << p.maximum(pairs - 11, 0)
    return p.where(x <= 1, INT32_MAX, multiplier), p.where(x <= 1, 0, p.maximum(11 - pairs, 0))


def _twice_reciprocal(x: Value) -> Value:
    """2 / (1 + x) in Q2.29, for Q0.31 `x` in [0, 1), by three Newton steps."""
    half = (x >> 1) + 2**30
    result = high_mul(half, _fixed(-32 / 17, 2)) + _fixed(48 / 17, 2)
    for _ in range(3):
        result = result + multiply_by_power(high_mul(result, _fixed(1, 2) - high_mul(half, result)), 2)
    return result


def _fixed(real: float, integer_bits: int = 0) -> int:
    return round(real * 2 ** (31 - integer_bits))


def _lanes(operand: Any) -> Value:
    """An int32 operand; an array whose elements are all equal becomes a scalar."""
    if isinstance(operand, Value):
        return operand
    array = np.asarray(operand, np.int32)
    return p.constant(array.flat[0] if array.size and (array == array.flat[0]).all() else array)
