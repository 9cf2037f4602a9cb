"""Scaling int32 lanes by a real number, in fixed point.

A scale is `multiplier * 2**(shift - 31)`. Multipliers and shifts are numbers, or arrays that broadcast.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from strop.ir import Value
from strop.operators import primitives as p
from strop.operators.primitives import quantization as late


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


def short_multiplier(scale: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
    """`quantize_multiplier` cut to 16 bits, as int64: the scale is `multiplier * 2**(shift - 15)`."""
    multiplier, shift = (part.astype(np.int64) for part in quantize_multiplier(scale))
    return np.minimum((multiplier + 2**15) >> 16, 2**15 - 1), shift


def input_radius(integer_bits: int, shift: int) -> int:
    """The largest integer that still fits `integer_bits` integer bits after a scaling with this shift."""
    return min(int((2**integer_bits - 1) * 2.0 ** (31 - integer_bits - shift)), 2**31 - 1)


def scale_once(x: Value, multiplier: Any, shift: Any) -> Value:
    """`x` scaled and rounded once, with ties going up."""
    return p.mul_shift(x, _lanes(multiplier), _lanes(31 - np.asarray(shift)))


def scale_twice(x: Value, multiplier: Any, shift: Any, ties_up: bool = False) -> Value:
    """`x` scaled as gemmlowp does: a high product that rounds ties up, and then `divide_by_power`."""
    left, right = np.maximum(shift, 0), np.maximum(np.negative(shift), 0)
    return shift_twice(x << _lanes(left) if left.any() else x, multiplier, 31, right, ties_up)


def shift_twice(x: Value, multiplier: Any, first: Any, second: Any, ties_up: bool = False) -> Value:
    """`x * multiplier`, shifted right by two constants in turn. Ties go up in the first, and then away or up."""
    if not np.any(second):
        return p.mul_shift(x, _lanes(multiplier), _lanes(first))
    return late.rescale(x, *map(_lanes, (multiplier, first, second)), ties="up" if ties_up else "away")


def rescale(x: Value, scale: ArrayLike, ties_up: bool = False) -> Value:
    """`scale_twice` by a real number."""
    return scale_twice(x, *quantize_multiplier(scale), ties_up)


def rescale_wide(x: Value, scale: ArrayLike) -> Value:
    """An int64 of up to 48 bits times a real number cut to 16 bits, rounded once, as int32."""
    short, shift = short_multiplier(scale)
    right = np.maximum(15 - shift, 1)
    return p.cast((x * short + (1 << (right - 1))) >> right, np.int32)


def high_mul(a: Value, b: Any) -> Value:
    """The product of two fixed-point numbers, whose integer bits add up. They must not both be -2**31."""
    return p.mul_shift(a, _lanes(b), 31)


def divide_by_power(x: Value, exponent: Any, ties_up: bool = False) -> Value:
    """`x / 2**exponent`, with ties going away from zero, or up. `x` lies strictly between the ends of int32."""
    return late.divide_by_power(x, _lanes(exponent), ties_up)


def _lanes(operand: Any) -> Value:
    """An int32 operand; an array whose elements are all equal becomes a scalar."""
    if isinstance(operand, Value):
        return operand
    array = np.asarray(operand, np.int32)
    return p.constant(array.flat[0] if array.size and (array == array.flat[0]).all() else array)
