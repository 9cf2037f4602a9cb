"""exp and the functions made from it, all free of branches.

Listed float32 coefficients are minimax fits by Lawson's reweighted least squares on 600 to 800 even points, weighted
by the error in the function's result. They were rounded one at a time from the first, refitting the rest each time.
"""

from __future__ import annotations

import math

from strop.simd.maths.series import by_type, fit, odd_series, polynomial, tangent_term
from strop.simd.portable import copy_sign, power_of_two, rounder
from strop.simd.vector import F32, Vec, select

LN2 = math.log(2)
# (e**r - 1) / r for |r| <= ln(2) / 2.
QUICK_EXP = (0.9999997, 0.4999915, 0.1666765, 0.04189785, 0.008289424)
# log2(erfc(a)) / a for a from 0 to 4, and (1 - 2**r) / r for |r| <= 1 / 2.
LOG_ERFC = (-1.627907, -0.91844475, -0.1483211, 0.027851753, -0.000266899, -0.0018248586, 0.0005555021, -5.941944e-05)
ONE_MINUS_EXP2 = (-0.6931472, -0.24022643, -0.055503577, -0.009618884, -0.0013391466, -0.00015242807)


def ln2_parts(like: Vec) -> tuple[float, float]:
    """ln(2) as a sum whose first part is short enough to multiply any exponent exactly."""
    return by_type(like, (0.693145751953125, 1.428606820309417e-06), (0.6931471803691238, 1.9082149292705877e-10))


def within_range(x: Vec) -> Vec:
    """Beyond these bounds e**x / 2 is infinite and e**x is zero."""
    return x.max(by_type(x, -104.0, -746.0)).min(by_type(x, 90.0, 711.0))


def reduced(x: Vec) -> tuple[Vec, Vec]:
    """A whole n and a small r with x = n ln(2) + r."""
    n = x.mul_add(1 / LN2, rounder(x)) - rounder(x)
    high, low = ln2_parts(x)
    return n, n.mul_add(-low, n.mul_add(-high, x))


def small_expm1(r: Vec) -> Vec:
    """e**r - 1 for what `reduced` leaves, within one ULP."""
    return (r * r).mul_add(polynomial(r, fit(lambda k: 1 / math.factorial(k + 2), -0.35, 0.35, by_type(r, 5, 11))), r)


def _quick_exp(r: Vec) -> list[float]:
    return [1.0, *(QUICK_EXP if r.dtype == F32 else fit(lambda k: 1 / math.factorial(k + 1), -0.35, 0.35, 12))]


def exp(x: Vec) -> Vec:
    n, r = reduced(within_range(x))
    return x.fn.target.scale(polynomial(r, _quick_exp(r)), n)


def halved_exp(x: Vec, halvings: Vec | float) -> Vec:
    """e**x / 2**halvings, for an x that is not positive and up to 31 halvings."""
    n, r = reduced(x.max(by_type(x, -104.0, -746.0)))
    return x.fn.target.scale(polynomial(r, _quick_exp(r)), n - halvings)


def expm1(x: Vec) -> Vec:
    n, r = reduced(x.max(-40.0).min(by_type(x, 89.0, 710.0)))
    half = power_of_two(n + rounder(x, -1))  # 2**n itself can overflow where the result does not
    return select(abs(x) < 2.0**-60, x, half.mul_add(small_expm1(r), half - 0.5) * 2.0)


def sigmoid(x: Vec) -> Vec:
    """2**n / (2**n + e**-r), scaled so that 2**n and the quotient stay normal numbers, which divide faster."""
    headroom = 64
    x = x.max(by_type(x, -104.0, -746.0)).min(40.0)
    biased = x.mul_add(1 / LN2, rounder(x, headroom))
    n, power, (high, low) = biased - rounder(x, headroom), power_of_two(biased), ln2_parts(x)
    r = n.mul_add(-low, n.mul_add(-high, x))
    one, *rest = ((-1) ** k * c for k, c in enumerate(_quick_exp(r)))
    quotient = power / polynomial(r, rest).mul_add(r, power.mul_add(2.0**-headroom, one))
    return x.fn.target.scale(quotient, x.like(-headroom).splat(x.lanes))


def tanh(x: Vec) -> Vec:
    """The hyperbolic tangent, by the addition formula from tanh(r) and tanh(n ln(2) / 2) = (2**n - 1) / (2**n + 1)."""
    x = x.max(-20.0).min(20.0)
    biased = x.mul_add(2 / LN2, rounder(x))
    # One part of ln(2) is enough: tanh flattens faster than the error grows.
    r = (biased - rounder(x)).mul_add(-LN2 / 2, x)
    series = fit(lambda k: (-1) ** k * tangent_term(k), 0, 0.0301, by_type(x, 3, 7))
    small, power = r * polynomial(r * r, [1.0, *series[1:]]), power_of_two(biased)
    above, below = power + 1.0, -(1.0 - power)  # negated last, which keeps the sign of a zero
    return small.mul_add(above, below) / small.mul_add(below, above)


def _half_exp(x: Vec) -> Vec:
    n, r = reduced(within_range(abs(x)))
    return x.fn.target.scale(small_expm1(r) + 1.0, n - 1.0)


def cosh(x: Vec) -> Vec:
    half = _half_exp(x)
    return half + 0.25 / half


def sinh(x: Vec) -> Vec:
    half, near = _half_exp(x), odd_series(x, lambda k: 1 / math.factorial(2 * k + 1), 1.0, by_type(x, 3, 7))
    return select(abs(x) < 1.0, near, copy_sign(half - 0.25 / half, x))


def erf(x: Vec) -> Vec:
    """1 - 2**(n + r), where n + r is log2(erfc(|x|)); for small x, n is zero and nothing cancels."""
    if x.dtype != F32:
        return _double_erf(x)
    size = abs(x).min(4.0)
    slope = polynomial(size, LOG_ERFC)
    biased = size.mul_add(slope, rounder(x))
    r, power = size.mul_add(slope, rounder(x) - biased), power_of_two(biased)
    return copy_sign((r * power).mul_add(polynomial(r, ONE_MINUS_EXP2), 1.0 - power), x)


def _double_erf(x: Vec) -> Vec:
    """The power series up to 1. Beyond, the trapezoidal rule on an integral for erfc, with its pole's correction."""
    size, step = abs(x).min(6.0), 0.5
    square = size * size
    series = fit(lambda k: 2 / math.sqrt(math.pi) * (-1) ** k / (math.factorial(k) * (2 * k + 1)), 0, 1, 13)
    terms = [math.exp(-((k * step) ** 2)) / (square + (k * step) ** 2) for k in range(12, 0, -1)]
    total = sum(terms[1:], terms[0]) + 0.5 / square
    erfc = size * (2 * step / math.pi) * exp(-square) * total - 2.0 / (exp(size * (2 * math.pi / step)) - 1.0)
    return select(size < 1.0, x * polynomial(square, series), copy_sign(1.0 - erfc, x))
