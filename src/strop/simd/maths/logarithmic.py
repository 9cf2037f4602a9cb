"""log and the functions made from it."""

from __future__ import annotations

import math

import numpy as np

from strop.simd.maths.exponential import LN2, ln2_parts, reduced, small_expm1, within_range
from strop.simd.maths.series import Pair, by_type, fit, polynomial
from strop.simd.portable import bits_of, copy_sign, fraction_bits, rounder
from strop.simd.vector import Vec, select

# log(1 + f) is 2 atanh(s) for s = f / (2 + f), and this bounds the square of s.
S_SQUARED = 0.0295
HUGE = 2.0**30  # 1 vanishes beside its square


def _split(x: Vec) -> tuple[Vec, Vec]:
    """A whole n and an f with x = 2**n (1 + f), 1 + f within a factor of sqrt(2) of 1."""
    shift, denormal = fraction_bits(x), x < float(np.finfo(x.dtype).tiny)
    bits = bits_of(select(denormal, x * 2.0**shift, x))
    n = (bits - int(np.array(math.sqrt(0.5), x.dtype).view(bits.dtype))) >> shift
    biased = (n + bits_of(x.like(rounder(x)))).bits(x.dtype)  # few targets convert int64 to float64
    return biased - select(denormal, x.like(rounder(x) + shift), rounder(x)), (bits - (n << shift)).bits(x.dtype) - 1.0


def _with_edges(x: Vec, result: Vec) -> Vec:
    """Put in the logarithm of zero, negative numbers, infinity and NaN."""
    return select(x > 0.0, select(x < math.inf, result, x), select(x.equals(0.0), x.like(-math.inf), math.nan))


def _log(x: Vec, correction: Vec | None = None) -> Vec:
    n, f = _split(x)
    s, (high, low) = f / (f + 2.0), ln2_parts(x)
    series = polynomial(s * s, fit(lambda k: 2 / (2 * k + 3), 0, S_SQUARED, by_type(x, 3, 7)))
    small = n * low if correction is None else n.mul_add(low, correction)
    # 2s is f - sf, which leaves the rounding of s in a small term.
    return _with_edges(x, n.mul_add(high, f + s.mul_add((s * s).mul_add(series, -f), small)))


def log(x: Vec) -> Vec:
    return _log(x)


def log1p(x: Vec) -> Vec:
    total = x + 1.0
    return select(x.equals(0.0), x, _log(total, (x - (total - 1.0)) / total))


def _inverse_hyperbolic(size: Vec, excess: Vec) -> Vec:
    """log(1 + excess), which tends to log(2 size)."""
    huge = size > HUGE
    result = log1p(select(huge, size - 1.0, excess))
    return select(huge, result + LN2, result)


def asinh(x: Vec) -> Vec:
    size = abs(x)
    return copy_sign(_inverse_hyperbolic(size, size + x * x / (x.fn.target.sqrt(x.mul_add(x, 1.0)) + 1.0)), x)


def acosh(x: Vec) -> Vec:
    over = x - 1.0
    return select(x < 1.0, math.nan, _inverse_hyperbolic(x, over + x.fn.target.sqrt(over.mul_add(over, over + over))))


def atanh(x: Vec) -> Vec:
    size = abs(x)
    return copy_sign(log1p((size + size) / (1.0 - size)) * 0.5, x)


def _long_log(x: Vec) -> Pair:
    """log(x) for a finite positive x, with the bits to spare that a large power needs."""
    n, f = _split(x)
    divisor = Pair.sum(x.like(2.0), f)
    inverse = 1.0 / divisor.high
    estimate = f * inverse
    back = Pair.product(estimate, divisor.high)
    s = Pair(estimate, (f - back.high - back.low - estimate * divisor.low) * inverse)
    square = s * s
    rest = square.high * polynomial(square.high, fit(lambda k: 2 / (2 * k + 5), 0, S_SQUARED, by_type(x, 3, 9)))
    cubic = square * s * (Pair.constant(x, 2 / 3, 2.0**-53 / 3) + Pair(rest, x.like(0.0)))
    whole = Pair(n, x.like(0.0)) * Pair.constant(x, LN2, 2.3190468138462996e-17)
    return whole + (Pair(s.high + s.high, s.low + s.low) + cubic)


def power(x: Vec, y: Vec) -> Vec:
    target, size = x.fn.target, abs(x)
    bounded = y.max(-(2.0**70)).min(2.0**70)
    exponent = _long_log(size) * Pair(bounded, y.like(0.0))
    regular = (size > 0.0) & (size < math.inf)
    high = select(regular, exponent.high, select(size < 1.0, -math.inf, size) * y)
    n, r = reduced(within_range(high))
    result = target.scale(small_expm1(r + select(abs(high) < 1000.0, exponent.low, 0.0)) + 1.0, n)
    whole = target.round(y, "trunc").equals(y)
    odd = whole & target.round(y * 0.5, "trunc").differs(y * 0.5)
    result = select(regular & (x < 0.0) & ~whole, math.nan, select(odd, copy_sign(result, x), result))
    return select(y.equals(0.0) | x.equals(1.0), 1.0, result)
