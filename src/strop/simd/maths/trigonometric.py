"""The circular functions and their inverses."""

from __future__ import annotations

import functools
import math

import numpy as np

from strop.simd.maths.series import Pair, by_type, fit, odd_series, polynomial, tangent_term
from strop.simd.portable import any_lane, bits_of, copy_sign, fraction_bits, frozen, rounder
from strop.simd.vector import Vec, select

PI_BITS = 1300
REDUCED = 0.79  # a little over pi / 4


@functools.cache
def _half_pi() -> int:
    """pi / 2 with PI_BITS fraction bits, by Euler's series."""
    total, term, k = 0, 1 << PI_BITS, 0
    while term:
        total, k = total + term, k + 1
        term = term * k // (2 * k + 1)
    return total


def _half_pi_parts(widths: list[int]) -> list[float]:
    """pi / 2 as a sum of floats with so many bits each."""
    parts, left = [], _half_pi()
    for width in widths:
        dropped = abs(left).bit_length() - width
        part = (left + (1 << dropped - 1)) >> dropped << dropped
        parts.append(part / (1 << PI_BITS))
        left -= part
    return parts


def _reduced(size: Vec) -> tuple[Vec, Vec]:
    """An integer n, right in its last two bits, and a small r with size = n pi / 2 + r."""
    fn, size, precision = size.fn, frozen(size), fraction_bits(size) + 1
    biased = size.mul_add(2 / math.pi, rounder(size, None))
    n, r = biased - rounder(size, None), size
    # Without FMA, the products are exact only if n and the parts are short.
    for part in _half_pi_parts([precision] * 3 if fn.target.has_fma else [precision // 2] * 4 + [precision]):
        r = n.mul_add(-part, r)
    quadrant, angle = fn.var(bits_of(biased)), fn.var(r)
    large = size > 2.0 ** (precision // 2 + (4 if fn.target.has_fma else 0))
    with fn.when(any_lane(large)):
        slow_quadrant, slow_angle = _reduced_exactly(size)
        quadrant.set(select(large, slow_quadrant, quadrant.get()))
        angle.set(select(large, slow_angle + (size - size), r))  # infinity gives NaN
    return quadrant.get(), angle.get()


def _reduced_exactly(size: Vec) -> tuple[Vec, Vec]:
    """Multiply by 2 / pi in integers, a hex digit at a time, and keep only the four limbs around the binary point."""
    fn, bits, width = size.fn, bits_of(size), fraction_bits(size) + 1
    bias, unsigned = np.finfo(size.dtype).maxexp - 1, np.dtype(f"u{size.dtype.itemsize}")
    places = (bits >> width - 1) + (3 * width - 1 - bias)  # of 2 / pi, to bring the point two bits below the top
    steps, significand = places >> 2, (((bits & (1 << width - 1) - 1) | 1 << width - 1) << (places & 3)).to(unsigned)
    words = (bias + 3 * width) // 32 + 1
    digits = fn.stack(np.uint32, words)
    for i in range(words):
        (digits + i).store((1 << PI_BITS + 32 * (i + 1)) // _half_pi() & 0xFFFFFFFF)
    limbs = [fn.var(fn.constant(0, unsigned, size.lanes)) for _ in range(4)]
    for step in map(fn.index, fn.loop(8 * words)):
        digit = ((digits + (step >> 3)).load() >> (28 - (step & 7) * 4).to(np.uint32)) & 15
        carry = significand * digit.to(unsigned)
        for limb in limbs:
            total = (limb.get() << 4) + carry
            limb.set(select(steps > step.to(steps.dtype), total & (1 << width) - 1, limb.get()))
            carry = total >> width
    *lower, top = (limb.get().to(bits.dtype) for limb in limbs)
    quadrant = (top + (1 << width - 3)) >> width - 2
    first, second, third = (
        limb.to(size.dtype) * 2.0 ** (2 - width * place)
        for place, limb in enumerate([top - (quadrant << width - 2), lower[2], lower[1]], 1)
    )
    turn = Pair.sum(first, second) + Pair(third, lower[0].to(size.dtype) * 2.0 ** (2 - 4 * width))
    angle = turn * Pair.constant(size, *_half_pi_parts([53, 53]))
    return quadrant, angle.high + angle.low


def _sine(quadrant: Vec, r: Vec) -> Vec:
    sine = odd_series(r, lambda k: (-1) ** k / math.factorial(2 * k + 1), REDUCED, by_type(r, 3, 6))
    series = fit(lambda k: (-1) ** k / math.factorial(2 * k + 4), 0, REDUCED**2, by_type(r, 3, 6))
    return _negated(select((quadrant & 1).equals(0), sine, polynomial(r * r, [1.0, -0.5, *series])), quadrant >> 1)


def _negated(x: Vec, if_odd: Vec) -> Vec:
    return (bits_of(x) ^ (if_odd << 8 * x.dtype.itemsize - 1)).bits(x.dtype)


def _sign_bit(x: Vec) -> Vec:
    return bits_of(x) >> 8 * x.dtype.itemsize - 1


def sin(x: Vec) -> Vec:
    return _negated(_sine(*_reduced(abs(x))), _sign_bit(x))


def cos(x: Vec) -> Vec:
    quadrant, r = _reduced(abs(x))
    return _sine(quadrant + 1, r)


def tan(x: Vec) -> Vec:
    quadrant, r = _reduced(abs(x))
    tangent = odd_series(r, tangent_term, REDUCED, by_type(x, 7, 15))
    return _negated(select((quadrant & 1).equals(0), tangent, -1.0 / tangent), _sign_bit(x))


def _small_asin(x: Vec) -> tuple[Vec, Vec]:
    """Where |x| is over 1/2; and asin(|x|), but acos(|x|) / 2 there."""
    size = abs(x)
    over = size > 0.5
    sine = select(over, x.fn.target.sqrt(size.mul_add(-0.5, 0.5)), size)
    return over, odd_series(sine, lambda k: math.comb(2 * k, k) / (4**k * (2 * k + 1)), 0.5, by_type(x, 5, 13))


def asin(x: Vec) -> Vec:
    over, angle = _small_asin(x)
    return copy_sign(select(over, angle.mul_add(-2.0, math.pi / 2), angle), x)


def acos(x: Vec) -> Vec:
    over, angle = _small_asin(x)
    return select(over, select(x < 0.0, angle.mul_add(-2.0, math.pi), angle * 2.0), math.pi / 2 - copy_sign(angle, x))


def atan(x: Vec) -> Vec:
    """Measured from 0, pi / 4 or pi / 2, whichever leaves a tangent of at most 1/2."""
    size = abs(x)
    low, high = size < 0.5, size > 2.0
    tangent = select(low, size, select(high, -1.0, size - 1.0)) / select(low, 1.0, select(high, size, size + 1.0))
    angle = odd_series(tangent, lambda k: (-1) ** k / (2 * k + 1), 0.5, by_type(x, 5, 13))
    return copy_sign(angle + select(low, 0.0, select(high, x.like(math.pi / 2), math.pi / 4)), x)


def atan2(y: Vec, x: Vec) -> Vec:
    slope = select(abs(y).equals(abs(x)), select(y.equals(0.0), y, 1.0), abs(y) / abs(x))  # 0 / 0 and inf / inf too
    angle = atan(slope)
    return copy_sign(select(bits_of(x) < 0, math.pi - angle, angle), y)
